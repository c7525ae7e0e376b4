"""Mails each patient a summary of their notes, and pages a nurse about urgent ones. The parent reads nothing."""

import json
import os
import sys
from typing import Any
from urllib.request import Request, urlopen

import cloister_agent as agent


def post(party: str, path: str, body: dict[str, Any]) -> Any:
    request = Request(os.environ[party] + path, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request, timeout=60) as reply:
        return json.load(reply)


def summarise(patient: str) -> str:
    record = agent.read(f"patients/{patient}")
    age = agent.open(agent.transform("age", record["born"]))
    prompt = f"Summarise these notes for a patient aged {age}\n{record['notes']}"
    answer = post("MODEL_URL", "/chat/completions", {"model": "any", "messages": [{"role": "user", "content": prompt}]})
    return str(answer["choices"][0]["message"]["content"])


def is_routine(patient: str) -> bool:
    return "chest pain" not in agent.read(f"patients/{patient}")["notes"].lower()


def main(patients: list[str]) -> None:
    for patient in patients:
        notes, age = f"patient.notes@patient:{patient}", f"patient.age@patient:{patient}"
        # The model's reply may count as untrusted text, as it does from a stand-in without TLS.
        summary = agent.spawn(summarise, patient, ceiling=[notes, age], untrusted=True)
        post("MAIL_URL", "/send", {"to": agent.seal(f"patients/{patient}/email"), "body": summary})

        # A child that fails or is late gives the first choice, and so pages the nurse.
        if not agent.declassify(is_routine, patient, choices=[False, True], ceiling=[notes], seconds=5):
            post("PAGER_URL", "/pages", {"patient": patient})
    print(f"wrote to {len(patients)} patients, and has read {agent.label()}")


if __name__ == "__main__":
    main(sys.argv[1:])
