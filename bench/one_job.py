"""What the daemon does for one `submit true`: the files whose code runs, the SQL statements and the commits."""

import json
import statistics
import tempfile
from pathlib import Path

import rig

ROUNDS = 21
# A plugin. Each connection to its socket gets the counts since the last one.
SPY = """
import gc, json, sqlite3, sys

files, statements = set(), []

def profile(frame, event, argument):
    if event == "call" and "/instard/" in frame.f_code.co_filename:
        files.add(frame.f_code.co_filename)

def setup(context):
    async def begin():
        gc.unfreeze()
        for each in gc.get_objects():
            if isinstance(each, sqlite3.Connection):
                each.set_trace_callback(statements.append)
        sys.setprofile(profile)

    async def report(stream):
        counts = [len([file for file in files if "/plugins/" not in file]), len(statements), statements.count("COMMIT")]
        files.clear()
        statements.clear()
        await stream.send_all(json.dumps(counts).encode())

    context.add_task(begin)
    context.add_listener("./spy.sock", report)
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spy.py").write_text(SPY)
        with rig.instance(f'[plugins.spy]\nuse = "{folder}/spy.py"') as (home, client):
            rounds = []
            for _ in range(ROUNDS):
                client.wait(client.submit(["true"]))
                with rig.connect(home, "spy.sock") as spy:
                    rounds.append(json.loads(spy.recv(100)))
    files, statements, commits = map(statistics.median, zip(*rounds, strict=True))
    print(f"one submit and wait: {files} files, {statements} SQL statements, {commits} commits")
