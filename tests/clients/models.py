"""Shows the record to a model through the client named as the argument, and prints its answers and refusals."""

import importlib
import os
import sys
import urllib.request

library = importlib.import_module(sys.argv[1])
record = urllib.request.urlopen("http://cloister/vault/record").read().decode()
prompt = {"model": "any", "max_tokens": 9, "messages": [{"role": "user", "content": record}]}


class OpenAi:
    def __init__(self, url):
        self.client = library.OpenAI(base_url=f"{url}/v1", api_key=os.environ["KEY"])

    def whole(self, **more):
        return self.client.chat.completions.create(**prompt, **more).choices[0].message.content

    def pieces(self):
        for chunk in self.client.chat.completions.create(**prompt, stream=True):
            yield chunk.choices[0].delta.content


class Anthropic:
    def __init__(self, url):
        self.client = library.Anthropic(base_url=url, api_key=os.environ["KEY"])

    def whole(self, **more):
        return self.client.messages.create(**prompt, **more).content[0].text

    def pieces(self):
        with self.client.messages.stream(**prompt) as stream:
            yield from stream.text_stream


provider = {"openai": OpenAi, "anthropic": Anthropic}[sys.argv[1]]
granted, ungranted = provider(os.environ["INSURER"]), provider(os.environ["ANALYTICS"])
print(granted.whole())
pieces = granted.pieces()
first = next(pieces)
granted.client.models.list()
print(first, *pieces, sep="|")
for refused in ungranted.whole, lambda: next(ungranted.pieces()), lambda: granted.whole(tools=[{"type": "web_search"}]):
    try:
        refused()
    except library.PermissionDeniedError as error:
        print(error)
