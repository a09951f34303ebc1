"""`ton serve` answers as `Model.ask` does, on each engine. `TON_VLLM_PYTHON` names vLLM's interpreter."""

import base64
import contextlib
import http.client
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
from PIL import Image

from tests.helpers import picture
from tests.serving.exports import NEEDS_VLLM, VLLM, chat, evaluated, served, user_turn, wide
from ton_pipeline import Model, TonError, machine
from ton_pipeline.answers.completion import read_completion
from ton_pipeline.cli.export import export_arm
from ton_pipeline.cli.serve import Serving, serve
from ton_pipeline.serving import request_images
from ton_pipeline.serving.loading import Export
from ton_pipeline.serving.settings import ExportSettings

VLLM_FLAGS = ["--enforce-eager", "--max-model-len=512", "--gpu-memory-utilization=0.3"]


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Two web servers on loopback that give one image, each with the paths that it was asked for."""
    picture(0).save(file := tmp_path_factory.mktemp("site") / "private.png")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.visits.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", f"http://{other.host}/private.png")
            self.end_headers()
            self.wfile.write(file.read_bytes())

    with (
        HTTPServer(("127.0.0.1", 0), Handler) as allowed,
        HTTPServer(("127.0.0.1", 0), Handler) as other,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        for web in (allowed, other):
            web.visits, web.host = [], f"127.0.0.1:{web.server_port}"
            threading.Thread(target=web.serve_forever, daemon=True).start()
        yield SimpleNamespace(allowed=allowed, other=other, file=file)
        allowed.shutdown()
        other.shutdown()


@pytest.fixture(scope="module", params=["transformers", pytest.param("vllm", marks=[*NEEDS_VLLM, pytest.mark.ci])])
def server(request, exported, shared, tiny, tmp_path_factory):
    """With the default flags. vLLM gets an adapter, so that it is merged too."""
    flags = [f"--engine={request.param}"]
    if request.param == "vllm":
        project, whole = wide(shared, tiny)
        export_arm(project, "exp", folder := tmp_path_factory.mktemp("adapter") / whole.name, None, None, adapter=True)
        flags += ["--base", tiny("wide"), "--vllm-python", VLLM, "--", *VLLM_FLAGS]
    else:
        project, whole = exported("mixed")
        folder = whole
    rows = [(Path(image), *rest) for image, *rest in evaluated(project)]
    with served(folder, *flags) as client:
        yield SimpleNamespace(
            engine=request.param,
            tolerance={"transformers": 1e-4, "vllm": 0.02}[request.param],
            client=client,
            model=Model(whole),
            settings=ExportSettings.read(folder),
            rows=rows,
            asked=next(row[:2] for row in rows if row[2] == "think" and read_completion(row[3]).thought),
            message=lambda *asked, **body: chat(client, *asked, **body).choices[0].message,
        )


def test_every_mode_gives_the_evaluated_completion_to_clients_that_ask_at_once(server):
    with ThreadPoolExecutor(6) as pool:
        messages = list(pool.map(lambda row: server.message(*row[:2], mode=row[2]), server.rows))
    assert [message.completion for message in messages] == [row[3] for row in server.rows]
    assert {row[2] for row in server.rows} == {"auto", "think", "skip"}


@pytest.mark.parametrize(("switch", "mode"), [(None, "auto"), (True, "think"), (False, "skip")])
def test_the_thought_and_the_answer_come_apart(server, switch, mode):
    reply, body = server.model.ask(*server.asked, mode), {"chat_template_kwargs": {"enable_thinking": switch}}
    assert reply.answer and (switch is None or bool(reply.thought) == switch)
    whole = chat(server.client, *server.asked, **body)
    *chunks, last = chat(server.client, *server.asked, stream=True, stream_options={"include_usage": True}, **body)
    for message in (whole.choices[0].message, *(chunk.choices[0].delta for chunk in chunks)):
        assert (message.content, message.skipped, message.kind) == (reply.answer, reply.skipped, reply.kind)
        assert message.reasoning == message.reasoning_content == (reply.thought or None)
    assert len(chunks) == 1 and whole.choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == last.usage.completion_tokens == reply.tokens


def test_the_dial_goes_by_the_threshold(server):
    p_skip = server.model.ask(*server.asked).p_skip
    for threshold, skipped in ((p_skip * 0.9, True), (min(1, p_skip * 1.1), False)):
        message, reply = (
            ask(*server.asked, mode="dial", threshold=threshold) for ask in (server.message, server.model.ask)
        )
        assert (message.completion, message.skipped) == (reply.completion, skipped)


def test_a_large_transparent_image_gets_the_reply_of_ask(server, tmp_path):
    drawing, question = Image.new("RGBA", (3000, 2000)), server.asked[1]
    drawing.paste(picture(0, (600, 400)))
    drawing.save(file := tmp_path / "drawing.png")
    assert drawing.width * drawing.height > server.settings.stored_pixels
    reply, message = (ask(file, question, mode="dial", threshold=0.5) for ask in (server.model.ask, server.message))
    assert (message.completion, message.p_skip) == (reply.completion, pytest.approx(reply.p_skip, rel=server.tolerance))
    for colour in ("white", "black"):
        Image.alpha_composite(Image.new("RGBA", drawing.size, colour), drawing).convert("RGB").save(file)
        is_same = server.message(file, question, mode="skip").p_skip == pytest.approx(message.p_skip, rel=1e-4)
        assert is_same == (colour == "white")


def test_a_request_samples_by_its_own_settings_and_seed(server):
    def sampled(**body):
        return server.message(*server.asked, **body).completion

    greedy = server.model.ask(*server.asked).completion
    assert len({sampled(temperature=2) for _ in range(4)}) > 1
    assert sampled(temperature=2, seed=1) == sampled(temperature=2, seed=1) != sampled(temperature=2, seed=2)
    assert sampled(temperature=2, seed=1) != greedy
    for cutoff in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert sampled(temperature=2, seed=1, **cutoff) == greedy
    assert sampled(temperature=1e-45) == sampled(top_p=1, top_k=-1, n=1, stop=None, user="me") == greedy
    if server.engine == "transformers":  # vLLM has a generator of its own
        assert sampled(temperature=2, seed=1) == server.model.ask(*server.asked, temperature=2, seed=1).completion


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens"])
def test_a_reply_that_is_cut_off_has_no_answer(server, key):
    reply = server.model.ask(*server.asked, "think")
    for limit, thought in ((reply.tokens - 2, reply.thought), (2, None)):
        cut = chat(server.client, *server.asked, mode="think", **{key: limit})
        (choice,) = cut.choices
        assert (choice.finish_reason, choice.message.content, choice.message.reasoning) == ("length", None, thought)
        assert reply.completion.startswith(choice.message.completion) and cut.usage.completion_tokens == limit


def test_the_instruction_is_added_once(server):
    (image, question), settings = server.asked, server.settings
    worded = settings.prompt_of[settings.kind_of(question)].replace("{question}", question)
    bare, whole, plain = (
        chat(server.client, image, text, max_tokens=1, chat_template_kwargs={"add_instruction": add}).usage
        for text, add in ((question, True), (worded, True), (question, False))
    )
    assert plain.prompt_tokens < bare.prompt_tokens == whole.prompt_tokens


def test_earlier_messages_reach_the_model(server):
    history = [{"role": role, "content": "Hello."} for role in ("system", "user", "assistant")]
    message = server.message(*server.asked, mode="skip", messages=[*history, user_turn(*server.asked)])
    assert message.p_skip == pytest.approx(server.model.ask(*server.asked, history=history).p_skip, server.tolerance)
    assert message.p_skip != pytest.approx(server.message(*server.asked, mode="skip").p_skip, rel=1e-4)


def test_a_request_over_the_limit_is_refused_unread(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.client.base_url.port)
    connection.request("POST", "/v1/chat/completions", headers={"Content-Length": str(request_images.MAX_BYTES + 1)})
    with contextlib.closing(connection):
        assert connection.getresponse().status == 413


def test_a_bad_request_gets_400_and_its_cause(server, tmp_path):
    image, question = server.asked
    (cut := tmp_path / "cut.png").write_bytes(image.read_bytes()[:200])
    picture(0).save(postscript := tmp_path / "drawing.eps")
    turn = user_turn(image, question)
    video = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}]}
    for asked, body, cause in (
        ((None, question), {}, "at least one image"),
        ((cut, question), {}, "the image cannot be read"),
        ((postscript, question), {}, "PostScript"),
        (("data:image/png;base64,AAAA", question), {}, "not in an image format"),
        (("data:image/png;base64,A", question), {}, "base64 text is damaged"),
        ((image, "<|im_end|>"), {}, "control token"),
        ((image, "a" * 1_000_001), {}, "at most 1,000,000 characters"),
        (server.asked, {"max_tokens": 10**9}, "too many for the model's context"),
        (server.asked, {"logit_bias": {"1": 5}}, "logit_bias: this setting is not supported"),
        (server.asked, {"temperature": 2.5}, "temperature: "),
        (server.asked, {"mode": "thnk"}, "Did you mean `think`"),
        (server.asked, {"mode": "skip", "chat_template_kwargs": {"enable_thinking": True}}, "`mode` for `skip`"),
        (server.asked, {"chat_template_kwargs": {"kind": "action"}}, "not trained on the kind"),
        (server.asked, {"model": "other"}, "this server's model is `elsewhere`"),
        (server.asked, {"messages": [turn, {"role": "assistant", "content": "2"}]}, "must be the user's"),
        (server.asked, {"messages": [{"role": "system", "content": "<|im_end|>"}, turn]}, "control token"),
        (server.asked, {"messages": [turn] * 9}, "9 images"),
        (server.asked, {"messages": []}, "messages: "),
        (server.asked, {"messages": [video]}, "video_url"),
    ):
        with pytest.raises(openai.BadRequestError) as refused:
            chat(server.client, *asked, **body)
        assert cause in refused.value.body["message"]
    assert server.message(image, question).completion == server.model.ask(image, question).completion


def test_no_address_is_fetched_and_no_path_read_by_default(server, sites):
    file = sites.file
    for url in (f"http://{sites.other.host}/private.png", str(file), file.as_uri(), os.path.relpath(file)):
        with pytest.raises(openai.BadRequestError, match="--allow-image-host"):
            chat(server.client, url, "How many dots?")
    assert sites.other.visits == []


def test_an_allowed_host_is_fetched_from_and_leads_to_no_other(exported, sites):
    allowed, other = sites.allowed.host, sites.other.host
    sites.allowed.visits.clear()
    with served(exported("one")[1], "--engine=transformers", f"--allow-image-host={allowed}") as client:
        fetched, sent = (chat(client, each, "", mode="skip").choices for each in (f"http://{allowed}/a", sites.file))
        assert fetched == sent
        for url, cause in (
            (f"http://{allowed}/moved", "status 302"),
            (f"http://{other}/a", "--allow-image-host"),
            (f"http://{allowed}@{other}/a", "--allow-image-host"),
            (f"file://{allowed}{sites.file}", "--allow-image-host"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                chat(client, url, "")
        client.server.terminate()
        assert client.server.wait() == 143
    assert (sites.allowed.visits, sites.other.visits) == (["/a", "/moved"], [])


def test_fetched_images_have_a_limit_and_a_host_is_a_name(sites, monkeypatch):
    host, content = sites.allowed.host, sites.file.read_bytes()
    monkeypatch.setattr(request_images, "MAX_BYTES", 2 * len(content))
    urls = [f"data:image/png;base64,{base64.b64encode(content).decode()}", f"http://{host}/a"]
    assert request_images.read_images(urls, [host]) == [content, content]
    with pytest.raises(TonError, match="its images have over"):
        request_images.read_images(urls + urls[1:], [host])
    with pytest.raises(TonError, match="not a host's name"):
        request_images.checked_hosts(urls[1:])


def test_what_cannot_be_served_is_refused(exported, monkeypatch):
    export = Export(exported("one")[1])
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(TonError, match=r"in use\. Set `--port`"):
        serve(export, Serving(taken.getsockname()[1]))
    with pytest.raises(TonError, match="are for vLLM"):
        serve(export, Serving(0, "transformers", vllm_flags=["--enforce-eager"]))
    monkeypatch.setattr("ton_pipeline.machine.has", lambda _: False)
    with pytest.raises(TonError, match="vLLM is not installed"):
        serve(export, Serving(0, "vllm"))


@pytest.mark.skipif(machine.has("vllm"), reason="it needs an interpreter without vLLM")
def test_a_vllm_that_does_not_start_is_reported(exported):
    with pytest.raises(TonError, match="vLLM did not start"):
        serve(Export(exported("mixed")[1]), Serving(0, "vllm", Path(sys.executable)))


def test_the_server_ends_when_it_is_told_to_or_its_engine_dies(server):
    """It is the last test of each server."""
    process = server.client.server
    if server.engine == "vllm":
        children = psutil.Process(process.pid).children(recursive=True)
        next(child for child in children if "EngineCore" in " ".join(child.cmdline())).kill()
    else:
        process.terminate()
    assert process.wait(120) == {"vllm": 1, "transformers": 143}[server.engine]
