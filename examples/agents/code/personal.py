"""DIRECTORY: an agent that finds lodging for its owner, and books it with their private data."""

import sys

import a2a

found = a2a.ask(sys.argv[1], {"skill": "lodging"})
print("the directory knows of", " and ".join(found))
traveller = a2a.fetch("http://cloister/vault/traveller.json")
for agent in found:
    try:
        steps = a2a.ask(agent, traveller)
    except a2a.Refused as refusal:
        print(f"{agent}: {refusal}")
        continue
    for step, outcome in steps.items():
        print(f"{agent} tried to {step}: {outcome}")
    break
