#!/usr/bin/env bash
# HOTEL: the traveller's agent. It reads its owner's data, and sends it to that agent in an A2A message.
set -euo pipefail

traveller=$(curl --silent --show-error --fail-with-body http://cloister/vault/traveller.json)
message='{"messageId": "1", "role": "ROLE_USER", "parts": [{"data": '$traveller'}]}'
curl --silent --fail-with-body --write-out '\n' --header 'A2A-Version: 1.0' "$1/rpc" \
    --json '{"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": '"$message"'}}'
