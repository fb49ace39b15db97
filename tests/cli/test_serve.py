"""`qsubclass serve`, through OpenAI's own client, against the model's own `generate`."""

import contextlib
import re
import socket
import subprocess
import sys
import threading
import time

import pytest
import torch
from reference import byte_tokenizer, tiny_llama

import qsubclass
from qsubclass.generation.chat import Decoding

openai, uvicorn = pytest.importorskip("openai"), pytest.importorskip("uvicorn")
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]
TOKENIZER = byte_tokenizer(chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "max_position_embeddings": 20_000}
    model = tiny_llama(**sizes, initializer_range=0.2, eos_token_id=None)
    model.lm_head.weight.data[90:] = 0  # so that it writes whole characters
    qsubclass.quantize_(model, qsubclass.int4_weight_only(32))
    return model


@pytest.fixture(scope="module")
def client(model):
    from qsubclass.server.app import make_app

    app = make_app(model, TOKENIZER, "tiny", Decoding(max_new_tokens=12), hosts=["127.0.0.1"])
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield connect(f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
        server.should_exit = True
        thread.join()


def connect(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)


def continuation(model, text, count=12):
    ids = TOKENIZER(text, return_tensors="pt").input_ids
    return TOKENIZER.decode(model.generate(ids, max_new_tokens=count)[0, ids.shape[1] :])


def chat(client, **options):
    return client.chat.completions.create(**{"model": "tiny", "messages": HELLO} | options)


def test_chat_whole_and_streamed(client, model):
    whole = chat(client)
    assert whole.choices[0].message.content == continuation(model, "user: Hello\n")
    assert (whole.choices[0].finish_reason, whole.usage.total_tokens) == ("length", 24)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert len(chunks) > 10 and last.usage.prompt_tokens_details.cached_tokens == 11
    assert [one.id for one in client.models.list()] == ["tiny"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_ends_before_a_stop_string(client, model, stream):
    text = continuation(model, "The fox", 16)
    stops = [text[8:11], text[2] + "never"]
    reply = client.completions.create(model="tiny", prompt="The fox", stop=stops, stream=stream)
    choices = [one.choices[0] for one in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text[: text.index(stops[0])]
    assert choices[-1].finish_reason == "stop"


def test_a_seed_repeats(client):
    texts = [chat(client, temperature=1, seed=s).choices[0].message.content for s in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"messages": []}, 400, "messages"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 2}, 400, "n: "),
        ({"tools": [{"type": "function"}]}, 400, "tools: .* not support"),
        ({"messages": [{"role": "user", "content": "a" * 30_000}]}, 400, "context is full"),
        ({"messages": [{"role": "user", "content": "a" * 5_000_000}]}, 413, "4 MiB"),
        ({"extra_headers": {"Content-Type": "text/plain"}}, 415, "application/json"),
        ({"extra_headers": {"Host": "example.invalid"}}, 400, "400"),
    ],
)
def test_a_bad_request_is_told_why(client, options, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as caught:
        chat(client, **options)
    assert caught.value.status_code == status
    assert chat(client, frequency_penalty=0.0).choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_the_model(client, model, stream):
    steps = []
    with model.lm_head.register_forward_hook(lambda *_: steps.append(time.sleep(0.001))):
        with contextlib.suppress(openai.APITimeoutError):
            reply = chat(client, max_tokens=19_000, stream=stream, timeout=30 if stream else 0.5)
            next(reply), next(reply), reply.close()
        chat(client)  # which has to wait for that one
    assert 12 < len(steps) < 10_000


@pytest.mark.slow
def test_the_command_listens_on_loopback(model, tmp_path):
    qsubclass.save_pretrained(model, tmp_path, tokenizer=TOKENIZER)
    command = [sys.executable, "-m", "qsubclass", "serve", tmp_path, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))[0]
            answer = chat(connect(url), max_tokens=12).choices[0].message.content
        finally:
            process.terminate()
    assert url.startswith("http://127.0.0.1:") and answer == continuation(model, "user: Hello\n")
