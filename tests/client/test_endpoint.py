"""The endpoint, through the real `openai` client, over a sampler that says what it is told."""

import asyncio
import contextlib
import resource
from types import SimpleNamespace

import numpy as np
import openai
import pytest
from aiohttp import web
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import PreTrainedTokenizerFast

from suite.client.chat_model import ChatModel
from suite.client.conversation import Conversation
from suite.client.jobs import Job
from suite.common.event_loop import EventLoop
from suite.config.data import DataSettings
from suite.config.sampling import SamplingSettings
from suite.data.tokenizer import Tokenizer
from suite.environments.endpoint import Endpoint
from suite.rpc.messages import Completion
from tests.data.conftest import Model
from tests.support import tiny
from tests.support.agents import post

DATA = DataSettings(dataset=["unread"])
HI = [{"role": "user", "content": "hi"}]
ADD = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


class Scripted:
    """A service that gives the next text, token by token."""

    stalls_at = None  # after so many tokens, the jobs submitted from now on wait to be stopped

    def __init__(self, tokenizer):
        self.tokenizer, self.texts, self.jobs, self.tasks = tokenizer, [], [], []

    def submit(self, request, version, after=None):
        self.jobs.append(job := Job(request, version))
        tokens = [*self.tokenizer.encode(self.texts.pop(0)).ids, self.tokenizer.eos_token_id]
        self.tasks.append(asyncio.ensure_future(self.say(job, tokens, self.stalls_at)))
        return job

    def stop(self, job):
        job.stopping = True

    async def say(self, job, tokens, stalls_at):
        while len(job.draft) < min(len(tokens), job.request.max_tokens) and not job.stopping:
            job.draft = np.array(tokens[: len(job.draft) + 1], np.int32)
            job.changed.set()
            await asyncio.sleep(0.001)
            while len(job.draft) == stalls_at and not job.stopping:
                await asyncio.sleep(0.001)
        job.extend(Completion(job.draft, -job.draft.astype(np.float32), len(job.draft) < len(tokens), None), 0)
        job.end()


@pytest.fixture
def served(tiny_model, tmp_path):
    tokenizer = Tokenizer(tiny_model(), DATA, False)
    tokenizer.stop_tokens = (2,)
    with serve(tokenizer, tmp_path) as served:
        yield served


@contextlib.contextmanager
def serve(tokenizer, folder):
    service, endpoint = Scripted(tokenizer), Endpoint("127.0.0.1")
    chat = ChatModel("tiny", service, tokenizer, 600, "`model` takes none", DATA, folder)
    conversation = Conversation(chat, SamplingSettings(max_completion_length=200, max_turns=9), None, (0,), 0)
    with contextlib.closing(EventLoop()) as loop, contextlib.ExitStack() as key:
        loop.start(endpoint.start()).result()
        access = key.enter_context(endpoint.granted(conversation))
        client = openai.OpenAI(base_url=access["base_url"], api_key=access["api_key"], max_retries=0)

        def ask(text, messages=HI, **options):
            service.texts.append(text)
            return client.chat.completions.create(model="any", messages=messages, **options)

        def episode():
            return loop.start(conversation.episode()).result()

        yield SimpleNamespace(**access, ask=ask, client=client, service=service, episode=episode, key=key)
        loop.start(endpoint.stop()).result()


def text_of(served, tokens):
    return served.service.tokenizer.spell(tokens.tolist())


def test_a_call_and_its_result_continue_the_sampled_tokens(served):
    reply = served.ask(f"<think>hm</think>so {CALL}", tools=[ADD])
    (choice,) = reply.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        "so",
        "hm",
    )
    assert (call.function.name, call.function.arguments) == ("add", '{"a": 1}')
    assert reply.usage.prompt_tokens == len(served.service.jobs[0].request.prompt)
    assert reply.usage.completion_tokens == len(CALL) + 21

    rewritten = {"role": "assistant", "content": "so ", "tool_calls": [call.model_dump()]}
    rewritten["tool_calls"][0]["function"]["arguments"] = '{"a":1}'
    results = [{"role": "tool", "tool_call_id": call.id, "content": "2<|im_end|>"}, {"role": "user", "content": "and?"}]
    assert served.ask("2", [*HI, rewritten, *results], tools=[ADD]).choices[0].finish_reason == "stop"
    episode = served.episode()
    assert not episode.forks and (episode.turns, episode.calls) == (2, 1)
    assert text_of(served, episode.tokens[episode.sampled]) == f"<think>hm</think>so {CALL}<|im_end|>2<|im_end|>"
    assert (episode.tokens == 2).sum() == 6, "the result's text ends no turn"


def test_a_stop_string_ends_sampling_and_a_limit_cuts_it_off(served):
    (choice,) = served.ask("<think>END</think>one END" + " two" * 30, stop=["END", "never"]).choices
    assert (choice.message.content, choice.finish_reason) == ("one ", "stop") and len(served.service.jobs[0].draft) < 40
    (choice,) = served.ask("abcdef", [*HI, choice.message, *HI], max_completion_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == ("abc", "length")
    episode = served.episode()
    assert text_of(served, episode.tokens).endswith("one END<|im_end|>\n<|im_start|>u:hi<|im_end|>\n<|im_start|>a:abc")
    assert text_of(served, episode.tokens[episode.sampled]) == "<think>END</think>one ENDabc"
    assert episode.logprobs.tolist() == (-episode.tokens[episode.sampled]).tolist()


@pytest.mark.parametrize(("stop", "sampled"), [("Seen: ", f"so {CALL}Seen: "), ("</tool_call>", f"so {CALL}")])
def test_a_call_that_a_stop_string_follows_or_closes_is_a_call(served, stop, sampled):
    (choice,) = served.ask(f"so {CALL}Seen: made up", tools=[ADD], stop=stop).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", "so", "add")
    result = {"role": "tool", "tool_call_id": call.id, "content": "2"}
    (choice,) = served.ask(f"no {stop} more", [*HI, choice.message, result], tools=[ADD], stop=stop).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "no ")
    episode = served.episode()
    assert not episode.forks and text_of(served, episode.tokens[episode.sampled]) == f"{sampled}no {stop}"
    assert f"{sampled}<|im_end|>" in text_of(served, episode.tokens)


def test_a_stream_comes_in_parts_and_adds_up_to_the_reply(served):
    text = "<think> first, think hard </think> then say a good deal more STOP unseen"
    *chunks, last = served.ask(text, stream=True, stop="STOP", stream_options={"include_usage": True})
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == "first, think hard"
    assert "".join(each.content or "" for each in deltas) == "then say a good deal more " and len(deltas) > 5
    assert chunks[-1].choices[0].finish_reason == "stop" and last.usage.completion_tokens == text.index(" unseen")

    served.service.texts.append(CALL)
    with served.client.chat.completions.stream(model="any", messages=HI, tools=[ADD]) as stream:
        assert stream.get_final_completion().choices[0].message.tool_calls[0].function.arguments == '{"a": 1}'
    assert [model.id for model in served.client.models.list()] == ["tiny"]


def streamed(chunks):
    deltas = [chunk.choices[0].delta for chunk in chunks]
    return tuple("".join(getattr(each, key, "") or "" for each in deltas) for key in ("reasoning_content", "content"))


def test_a_stream_repeats_no_character_that_is_spelt_in_bytes(tmp_path):
    """SentencePiece shows a whole run of bytes as unreadable while its last character is incomplete."""
    pieces = ["<|im_start|>", "<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=pieces[1], extra_special_tokens=pieces[:1], chat_template=tiny.TEMPLATE
    ).save_pretrained(tmp_path)
    with serve(Tokenizer(tmp_path, DATA, False), tmp_path) as served:
        assert streamed(served.ask("né 🙂🙃 ok", stream=True)) == ("", "né 🙂🙃 ok")


def test_a_stream_leaks_no_part_of_the_markup_around_reasoning(tmp_path):
    text = "<|channel|>analysis<|message|>one two<|end|><|start|>assistant<|channel|>final<|message|>yes no"
    with serve(Model("gptoss", tmp_path).tokenizer(), tmp_path) as served:
        assert streamed(served.ask(text, stream=True)) == ("one two", "yes no")
        assert served.ask(text, stop="a").choices[0].message.content == "yes no"


def test_a_stream_that_the_agent_leaves_is_trained(served):
    served.service.stalls_at = 3
    with served.ask("abcdef", stream=True) as stream:
        assert any(chunk.choices[0].delta.content for chunk in stream)
    served.service.stalls_at = None
    served.ask("gh", [{"role": "user", "content": "next"}])
    served.key.close()
    episode = served.episode()
    assert episode.messages[-1]["content"] == "gh" and not episode.truncated
    left = text_of(served, served.service.jobs[0].completion.tokens)
    assert left in ("a", "ab", "abc") and text_of(served, episode.tokens[episode.sampled]) == f"gh<|im_end|>{left}"


def test_a_stream_that_is_left_just_before_a_write_logs_no_error(served, monkeypatch, caplog):
    write = web.StreamResponse.write

    async def closed_first(response, data):
        response._req.transport.close()
        await write(response, data)

    monkeypatch.setattr(web.StreamResponse, "write", closed_first)
    served.service.stalls_at = 3
    served.ask("abcdef", stream=True).close()
    served.key.close()
    served.episode()
    assert served.service.jobs[0].stopping and not caplog.get_records("call")


def test_a_reply_that_is_lost_while_it_is_being_stopped_is_an_error_to_retry(served, monkeypatch):
    """Its replica has died, and the next one hands the request back unstarted."""
    with monkeypatch.context() as patch:
        patch.setattr(Job, "extend", lambda *_: None)
        with pytest.raises(openai.InternalServerError, match="Try again"):
            served.ask("one END" + " two" * 30, stop="END")
    served.ask("ok")
    episode = served.episode()
    assert not episode.forks and text_of(served, episode.tokens[episode.sampled]) == "ok<|im_end|>"


def test_the_choice_that_the_agent_picks_is_the_one_that_goes_on(served):
    served.service.texts += ["<think>a</think>yes"]
    first, _ = served.ask("<think>bcd</think>yes", n=2).choices
    served.ask("ok", [*HI, first.message, *HI])
    assert "<think>a</think>" in text_of(served, served.service.jobs[-1].request.prompt)
    episode = served.episode()
    sampled = text_of(served, episode.tokens[episode.sampled]).split("<|im_end|>")
    assert sorted(sampled) == ["", "<think>a</think>yes", "<think>bcd</think>yes", "ok"]


def test_a_call_is_one_turn_however_many_choices_it_has(served):
    for _ in range(9):
        served.service.texts.append("a")
        assert len(served.ask("b", n=2).choices) == 2
    with pytest.raises(openai.BadRequestError, match="max_turns: 9"):
        served.ask("c")
    assert len({job.request.seeds[0] for job in served.service.jobs}) == 18


def test_an_agent_that_shortens_its_history_after_a_refusal_is_not_cut_off(served):
    served.ask("one")
    assert post(served.base_url, served.api_key, {"messages": [{"role": "user", "content": "a" * 600}]})[0] == 400
    assert served.episode().truncated
    served.ask("two")
    assert not served.episode().truncated


def test_a_later_system_message_reaches_the_model_where_the_template_moves_it(tmp_path):
    with serve(Model("deepseekv3", tmp_path).tokenizer(), tmp_path) as served:
        reply = served.ask("yes").choices[0].message
        served.ask("no", [*HI, reply, {"role": "developer", "content": "Hello there"}, *HI])
        assert "Hello there" in text_of(served, served.service.jobs[-1].request.prompt)


def test_more_episodes_may_connect_than_the_usual_limit_on_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        with contextlib.closing(EventLoop()) as loop:
            endpoint = Endpoint("127.0.0.1")
            loop.start(endpoint.start()).result()
            loop.start(endpoint.stop()).result()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == limits[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "The request is not valid"),
        (b"\xff", 400, "The request is not valid"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400, "The request is not valid"),
        (b"[" * 5000, 400, "The request is not valid"),
        ({"messages": []}, 400, "`$.messages`"),
        ({"messages": HI, "max_tokens": 0}, 400, "`$.max_tokens`"),
        ({"messages": HI, "tools": [{"function": {}}]}, 400, "missing required field `name`"),
        ({"messages": [{"role": "king", "content": ""}]}, 400, "unknown role"),
        ({"messages": [{"role": "user"}]}, 400, "no `content`"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, 400, "neither text nor an image"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, 400, "`model` takes none"),
        ({"messages": [{"role": "user", "content": [PICTURE | {"image_url": {"url": "a.png"}}]}]}, 400, "data URL"),
        ({"messages": [{"role": "user", "content": "a" * 600}]}, 400, "maximum context length is 600 tokens"),
        ({"messages": [{"role": "user", "content": "a" * 10**7}], "stream": True}, 400, "maximum context length"),
        (b" " * (65 << 20), 413, "larger than 64 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_a_clear_answer_and_the_episode_goes_on(served, body, status, message):
    found, answer = post(served.base_url, served.api_key, body)
    assert found == status and message in answer["error"]["message"], answer
    assert served.ask("ok").choices[0].message.content == "ok" and served.episode().turns == 1


def test_only_an_episodes_own_key_works_and_only_while_it_lives(served):
    assert served.base_url.startswith("http://127.0.0.1:")
    assert post(served.base_url, "sk-wrong", {"messages": HI})[1]["error"]["code"] == "invalid_api_key"
    assert (
        "Use POST /v1/chat/completions"
        in post(served.base_url, served.api_key, {}, "/responses")[1]["error"]["message"]
    )
    with pytest.raises(openai.BadRequestError) as refusal:
        served.ask("", [{"role": "user", "content": "a" * 600}])
    assert refusal.value.code == "context_length_exceeded"
    served.service.texts[:] = []
    served.ask("a" * 300)
    with pytest.raises(openai.BadRequestError, match="has sampled its `max_completion_length: 200`"):
        served.ask("")
    served.key.close()
    with pytest.raises(openai.AuthenticationError):
        served.ask("")
