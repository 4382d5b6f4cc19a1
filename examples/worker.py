#!/usr/bin/env python3
"""Writes each file's SHA-256:  poll start --dir inbox --worker -- ./worker.py"""
import hashlib, json, pathlib, sys

for item in map(json.loads, sys.stdin):
    try:
        digest = hashlib.sha256(pathlib.Path(item["item"]).read_bytes()).hexdigest()
        pathlib.Path(item["out"], item["name"] + ".sha256").write_text(digest + "\n")
        print("ok", flush=True)
    except OSError as error:
        print("retry", error.strerror, flush=True)
