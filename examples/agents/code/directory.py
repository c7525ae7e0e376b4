"""URL...: an agent that knows where agents for lodging are. It vouches for none of them."""

import sys

import a2a

a2a.serve("Directory", "search", lambda wanted: sys.argv[1:] if wanted == {"skill": "lodging"} else [])
