"""The client against a stub server on loopback. `test_real_vllm.py` has the real one."""

import json
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.helpers import example, model_source, run, sql, tiny_experiment, write_csv, write_experiment
from ton_pipeline.answers.prompts import think_prompt
from ton_pipeline.engines import client
from ton_pipeline.engines import server as server_module
from ton_pipeline.engines.remote import RemoteEngine, Reply
from ton_pipeline.engines.server import ServerEngine
from ton_pipeline.errors import TonError
from ton_pipeline.example import Turn
from ton_pipeline.packed.sequences import Cutoff, Request
from ton_pipeline.runtime.experiment.placement import Server

KEY = "sk-not-a-real-key"


class Stub(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.paths.append(self.path)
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
        if server.reply and (scripted := server.reply(body)):
            status, reply = scripted
        if status not in ("slow", "drop"):
            self.send_response(status)
            self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": self.server.models}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def stub(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT", 0)
    monkeypatch.setenv("TON_TEST_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Stub) as server:
        server.lock, server.seen, server.script, server.open, server.most = threading.Lock(), [], [], 0, 0
        server.reply, server.retry_after, server.paths = None, "0", []
        server.settings = {"url": f"http://127.0.0.1:{server.server_port}/v1", "api_key_env": "TON_TEST_KEY"}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def ask(stub, count=1, **settings):
    asking = client.Client(Server(**stub.settings, **settings))
    return asking.map(lambda seed: asking.chat({"seed": seed}), range(count))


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
            return [Reply([self.prompter.image_id, *call.prompt.ids], [], [1], [0.0]) for call in calls]

    prompter = model_source(project, tiny("qwen2_5_vl")).prompter
    with pytest.raises(TonError, match=r'--mm-processor-kwargs .*"max_pixels": 12544'):
        Resizing(prompter).generate([Request(prompter.prompt(example(project.root, 0), think_prompt))], 4, 1)


def test_the_wait_that_a_server_asks_for_is_kept(stub, monkeypatch):
    waits = []
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=waits.append))
    for stub.retry_after in ("7", "0.5"):
        stub.script += [429]
        ask(stub)
    assert waits == [7, 0.5]


@pytest.mark.parametrize(
    ("served", "name"),
    [
        ([{"id": "Org/Model"}], "Org/Model"),
        ([{"id": "other"}, {"id": "alias", "root": "/hub/models--org--model/snapshots/1"}], "alias"),
        ([{"id": "else/model", "root": "else/model"}, {"id": "org/model", "parent": "else/model"}], None),
    ],
)
def test_a_server_of_another_model_is_refused_by_name(project, tiny, stub, served, name):
    source, stub.models = model_source(project, tiny("smolvlm")), served
    assert source.prompter
    source.params = source.params.model_copy(update={"model": "org/model"})
    if name:
        assert ServerEngine(Server(**stub.settings), source)._base == name
    else:
        with pytest.raises(TonError, match="serves `else/model`, and the experiment's model is `org/model`"):
            ServerEngine(Server(**stub.settings), source)


def engine_on(stub, project, folder, **settings):
    stub.models = [{"id": str(folder)}]
    return ServerEngine(Server(**stub.settings, **settings), model_source(project, folder))


def test_a_model_that_thinks_is_asked_by_token_ids_and_only_one_skip_is_scored(project, tiny, stub):
    def reply(body):
        ids, asked = body["prompt"], "prompt_logprobs" in body
        scores = [{str(token): {"logprob": -0.5}} for token in ids] if asked else None
        choice = {"prompt_token_ids": ids, "prompt_logprobs": scores, "token_ids": [body["seed"]]}
        return 200, {"choices": [choice | {"logprobs": {"token_logprobs": [-1.0]}}]}

    engine, stub.reply = engine_on(stub, project, tiny("qwen3"), concurrency=1), reply
    prompt = engine.prompter.prompt(example(project.root, 0, images=0), think_prompt)
    skip, thought = engine.prompter.forcing.skip, engine.prompter.encode("<think>\nA long thought")
    requests = [
        Request(prompt, 41, skip),
        Request(prompt, 52, skip),
        Request(prompt, 63, thought, cutoff=Cutoff(5, 0.9, 0.1)),
    ]
    generations = engine.generate(requests, 64, 0.6)
    assert [each.ids for each in generations] == [(*skip, 41), (*skip, 52), (*thought, 63)]
    assert [each.forced_log_probs for each in generations] == [(-0.5,) * len(skip)] * 2 + [()]
    sent = [(body["top_k"], body["top_p"], body["min_p"], "prompt_logprobs" in body) for _, body in stub.seen]
    assert sent == [(0, 1, 0, True), (0, 1, 0, False), (5, 0.9, 0.1, False)]
    assert set(stub.paths) == {"/v1/completions"}


def test_a_chat_holds_the_earlier_turns_and_each_ones_images(project, tiny):
    history = (Turn("system", "Be kind."), Turn("user", "How many?", images=1), Turn("assistant", "3"))
    asked = replace(example(project.root, 0, "And here?", images=2), history=history)
    prompt = model_source(project, tiny("qwen2_5_vl")).prompter.prompt(asked, lambda *_: "And here?")
    first, second = client.image_urls(prompt)
    sent = [
        (turn["role"], *(part.get("text") or part["image_url"]["url"] for part in turn["content"]))
        for turn in client.messages(prompt)
    ]
    assert sent == [
        ("system", "Be kind."),
        ("user", first, "How many?"),
        ("assistant", "3"),
        ("user", second, "And here?"),
    ]


def test_a_server_that_takes_no_ids_with_images_is_told_the_flag(project, tiny, stub):
    engine = engine_on(stub, project, tiny("qwen3_vl_thinking"))
    stub.script += [403]
    with pytest.raises(TonError, match="needs `vllm serve --enable-scale-out`"):
        engine.generate([Request(engine.prompter.prompt(example(project.root, 0), think_prompt))], 4, 0)


def test_grpo_refuses_log_probabilities_from_before_its_temperature(project, tiny, stub):
    choice = {"token_ids": [93], "logprobs": {"content": [{"logprob": -5.2}]}}
    stub.models = [{"id": str(tiny("smolvlm"))}]
    stub.reply = lambda body: (200, {"prompt_token_ids": [1], "choices": [choice]})
    experiment = tiny_experiment(project, tiny("smolvlm"), sft=None, server=stub.settings)
    experiment["grpo"] |= {"engine": "server", "temperature": 0.7}
    write_experiment(project, experiment)
    with pytest.raises(TonError, match="--logprobs-mode processed_logprobs"):
        run(project, stages=["dataset", "grpo"])


@pytest.mark.parametrize("refusals", [2, 3])
def test_new_weights_are_never_used_with_the_old_prefix_cache(project, tiny, stub, monkeypatch, refusals):
    monkeypatch.setattr(server_module, "RESET_WAIT", 0)
    stub.reply = lambda body: (200, {"success": stub.paths.count("/reset_prefix_cache") > refusals})
    engine = engine_on(stub, project, tiny("smolvlm"), retries=2)
    project.state.mkdir(exist_ok=True)
    with pytest.raises(TonError, match="cannot empty its prefix cache") if refusals == 3 else nullcontext():
        engine.use(tiny("smolvlm"))
    assert stub.paths.count("/reset_prefix_cache") == 3


@pytest.fixture
def teach(project, tiny, stub):
    """Runs the thoughts of nine questions, and gives the reason of each reject."""
    write_experiment(
        project, tiny_experiment(project, tiny("smolvlm"), thoughts={"teacher": "big"}, server=stub.settings)
    )
    rows = [(f"{i}.png", f"How many Q{i}?", 3, "train" if i < 9 else "test") for i in range(12)]
    write_csv(project.root / "data/t.csv", [("image", "question", "answer", "split"), *rows])

    def of(reply, events=None):
        stub.reply = reply
        run(project, stages=("dataset", "thoughts"), events=events)
        return [reason for (reason,) in sql(project, "select reason from rejects")]

    return of


def saying(content="I count them one by one.", reason="stop", **message):
    return 200, {"choices": [{"message": {"content": content, **message}, "finish_reason": reason}]}


def asks_about(body, *numbers):
    return any(f"Q{number}?" in json.dumps(body) for number in numbers)


@pytest.mark.parametrize(
    ("reply", "rejects"),
    [
        (saying(reason="eos"), []),
        (saying(reason=None), []),
        (saying([{"type": "text", "text": "I count them one by one."}]), []),
        (saying(reason="length"), ["thought truncated"]),
        (saying(None, "content_filter"), ["thought was declined by the teacher"]),
        (saying(None, refusal="No."), ["thought was declined by the teacher"]),
        ((400, {"error": {"message": "The image is too large."}}), ["thought was refused with 400"]),
    ],
)
def test_one_odd_reply_of_a_teacher_costs_its_row_at_most(teach, reply, rejects):
    assert teach(lambda body: asks_about(body, 0) and reply) == rejects


def test_a_teacher_that_refuses_every_request_stops_the_stage_with_its_words(teach):
    with pytest.raises(TonError, match=r"answered 400.*takes no images"):
        teach(lambda body: (400, {"error": {"message": "This model takes no images."}}))


def test_a_reasoning_model_gets_the_fields_that_it_takes(teach, stub):
    def reply(body):
        if "max_tokens" in body:
            return 400, {
                "error": {"message": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}
            }
        return "temperature" in body and (400, {"error": {"code": "unsupported_value", "param": "temperature"}})

    assert teach(reply) == []
    assert stub.seen[-1][1]["max_completion_tokens"] == 256


@pytest.mark.parametrize("failure", [saying(""), (200, {"choices": []}), (200, {"error": {"message": "overloaded"}})])
def test_failed_replies_are_asked_for_again_on_the_next_run(teach, stub, failure):
    with pytest.raises(TonError, match="an empty reply for 4 of 9 examples"):
        teach(lambda body: asks_about(body, 0, 1, 2, 3) and failure)
    stub.seen.clear()
    assert (teach(None), len(stub.seen)) == ([], 4)


def test_replies_that_fail_in_three_runs_are_rejected_with_a_warning(teach):
    def reply(body):
        return asks_about(body, 0, 1) and saying("")

    for _ in range(2):
        with pytest.raises(TonError, match="Run again"):
            teach(reply)
    assert teach(reply, events := []) == ["thought got no reply"] * 2
    assert any("2 of 9 examples got no usable thought" in event.text for event in events)
