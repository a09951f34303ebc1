"""The client against a stub server on loopback. `test_real_vllm.py` has the real one."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.helpers import example, model_source, run, sql, tiny_experiment, write_csv, write_experiment
from ton_pipeline.engines import client
from ton_pipeline.engines.remote import RemoteEngine, Reply
from ton_pipeline.errors import TonError
from ton_pipeline.experiment.placement import Server
from ton_pipeline.modeling.sequences import Request
from ton_pipeline.prompts import think_prompt

KEY = "sk-not-a-real-key"


class Stub(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.seen.append((self.headers["Authorization"], body))
            server.open += 1
            server.most, status = max(server.most, server.open), server.script.pop(0) if server.script else 200
        time.sleep(1 if status == "slow" else 0.02)
        with server.lock:
            server.open -= 1
        choice = {
            "index": 0,
            "message": {"content": f"I count them all, seed {body.get('seed')}."},
            "finish_reason": "stop",
        }
        reply = {"choices": [choice]} if status == 200 else {"error": f"no good: {self.headers['Authorization']}"}
        if status not in ("slow", "drop"):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stub(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0)
    monkeypatch.setenv("TON_TEST_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as server:
        server.lock, server.seen, server.script, server.open, server.most = threading.Lock(), [], [], 0, 0
        server.settings = {"url": f"http://127.0.0.1:{server.server_port}/v1", "api_key_env": "TON_TEST_KEY"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def ask(stub, count=1, **settings):
    return client.Client(Server(**stub.settings, **settings)).chat(range(count), lambda seed: {"seed": seed})


def test_replies_keep_their_order_and_concurrency_is_bounded(stub):
    replies = ask(stub, 20, concurrency=3)
    assert [reply["choices"][0]["message"]["content"].split()[-1] for reply in replies] == [f"{n}." for n in range(20)]
    assert 1 < stub.most <= 3


def test_passing_failures_are_tried_again(stub):
    stub.script += [429, 503, "drop", "slow", 500]
    assert len(ask(stub, timeout=0.5)) == 1
    assert len(stub.seen) == 6


@pytest.mark.parametrize(
    ("script", "message", "tries"),
    [
        ([400], "answered 400", 1),
        ([401], "Check the key", 1),
        ([503] * 9, "answered 503", 3),
        (["drop"] * 9, "no answer", 3),
    ],
)
def test_lasting_failures_stop_with_the_cause_and_without_the_key(stub, script, message, tries):
    stub.script += script
    with pytest.raises(TonError, match=message) as caught:
        ask(stub, retries=2)
    assert len(stub.seen) == tries
    assert KEY not in str(caught.value)


def test_a_teacher_writes_thoughts_and_the_key_is_stored_nowhere(project, tiny, stub):
    write_experiment(
        project, tiny_experiment(project, tiny("smolvlm"), thoughts={"teacher": "big"}, server=stub.settings)
    )
    rows = [(f"{i}.png", "How many?", 3, "train" if i < 9 else "test") for i in range(12)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split"), *rows])
    run(project, stages=("dataset", "thoughts"))
    assert sql(project, "select count(distinct thought) from thoughts where thought like 'I count them all%'") == [(9,)]
    assert {(key, *sorted(body)) for key, body in stub.seen} == {
        (f"Bearer {KEY}", "max_tokens", "messages", "model", "seed", "temperature", "top_p")
    }
    assert not any(KEY.encode() in file.read_bytes() for file in project.root.rglob("*") if file.is_file())


def test_an_engine_that_sees_another_prompt_stops_the_run_and_gives_the_flag(project, tiny):
    class Resizing(RemoteEngine):
        def _call(self, calls):
            return [Reply([self.prompter.image_id, *call.prompt.ids], [], [([1], [0.0])]) for call in calls]

    prompter = model_source(project, tiny("qwen2_5_vl")).prompter
    with pytest.raises(TonError, match=r'--mm-processor-kwargs .*"max_pixels": 12544'):
        Resizing(prompter).generate([Request(prompter.prompt(example(project.root, 0), think_prompt))], 4, 1)
