"""Calls and thinking, from scripted models and from random ones."""

import jsonschema
import pytest
import transformers

import onnxruntime_ep_amx as amx
from onnxruntime_ep_amx.generation.conversations import TemplateInputs
from onnxruntime_ep_amx.generation.tools import read_tools
from onnxruntime_ep_amx.messages import AmxError
from tests.support.tool_models import QUESTION, QWEN_TAGS, TOOLS, WEATHER, llama_call, qwen_call

TOKYO, CLOCK = ("weather", {"city": '東京 "}'}), ("clock", {})
NO_THINKING = {"template_variables": {"enable_thinking": False}}
VERDICT = {"type": "object", "properties": {"name": {"type": "boolean"}}, "required": ["name"]}


@pytest.fixture(scope="module")
def generators(tool_model, language_model):
    folders = {format: tool_model(format) for format in ("qwen", "llama")}
    folders["plain"] = language_model().folder
    return {format: amx.Generator(folder, threads=1) for format, folder in folders.items()}


@pytest.mark.parametrize(
    ("format", "written", "thinking", "text", "calls"),
    [
        ("qwen", "good {bad}", "", "good {bad}", []),
        ("qwen", qwen_call("weather", **TOKYO[1]), "", "", [TOKYO]),
        (
            "qwen",
            f"<think>\né\n\nno\n</think>\n\nyes{qwen_call('clock')}\n"
            + qwen_call("weather", **TOKYO[1]),
            "é\n\nno",
            "yes",
            [CLOCK, TOKYO],
        ),
        ("llama", "good {bad}", "", "good {bad}", []),
        ("llama", llama_call("weather", **TOKYO[1]), "", "", [TOKYO]),
        ("llama", "<|python_tag|>" + llama_call("clock"), "", "", [CLOCK]),
    ],
)
def test_a_reply_comes_in_its_parts(generators, script, format, written, thinking, text, calls):
    script(written)
    stream = generators[format].stream(QUESTION, tools=TOOLS)
    assert "".join(stream) == text
    reply = stream.reply()
    assert (reply, reply.thinking, reply.tool_calls) == (text, thinking, calls)
    assert reply.finish_reason == "end"


@pytest.mark.parametrize("format", ["qwen", "llama", "plain"])
@pytest.mark.parametrize("choice", ["required", "weather"])
def test_a_random_model_calls_with_arguments_that_fit(generators, format, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, **NO_THINKING}
    prompts = [[{"role": "user", "content": "good" * count}] for count in range(1, 5)]
    for reply in generators[format].generate_many(prompts, temperature=2, seed=0, **options):
        ((name, arguments),) = reply.tool_calls
        assert (reply, reply.finish_reason) == ("", "end")
        if (name, arguments) != CLOCK or choice == "weather":
            assert name == "weather"
            jsonschema.validate(arguments, WEATHER["function"]["parameters"])


def test_a_call_that_is_cut_is_no_call(generators, script):
    script(f"{qwen_call('clock')}\n{qwen_call('weather', city='Paris')}")
    whole = generators["qwen"].generate(QUESTION, tools=TOOLS)
    reply = generators["qwen"].generate(QUESTION, whole.completion_tokens - 4, tools=TOOLS)
    assert (reply, reply.tool_calls, reply.finish_reason) == ("", [CLOCK], "max_new_tokens")


@pytest.mark.parametrize(("format", "call"), [("qwen", qwen_call), ("llama", llama_call)])
def test_beside_a_schema_a_reply_is_a_call_or_fits(generators, script, format, call):
    script("<|python_tag|>" * (format == "llama") + call("clock"), '{"name": true}')
    first = generators[format].generate(QUESTION, tools=TOOLS, schema=VERDICT)
    assert (first.tool_calls, first.parsed) == ([CLOCK], None)
    messages = [*QUESTION, first.message, {"role": "tool", "content": "12"}]
    second = generators[format].generate(messages, tools=TOOLS, schema=VERDICT)
    assert (second.tool_calls, second.parsed) == ([], {"name": True})


@pytest.mark.parametrize("variables", [{}, {"must_think": True}])
def test_a_schema_and_a_stop_string_bind_only_the_answer(generators, script, variables):
    script('<think>\nno {JSON\n</think>\n\n{"name": false}')
    for options, text in (
        ({"schema": VERDICT}, '{"name": false}'),
        ({"stop": [":", "no"]}, '{"name"'),
    ):
        reply = generators["qwen"].generate(QUESTION, template_variables=variables, **options)
        assert (reply.thinking, reply) == ("no {JSON", text)
    with pytest.raises(AmxError, match="while the model was thinking"):
        _ = generators["qwen"].generate(QUESTION, 5, template_variables=variables, schema={}).parsed


def test_thinking_can_be_turned_off(generators, script):
    script("<think>\n\n</think>\n\n<think>good")
    reply = generators["qwen"].generate(QUESTION, schema=VERDICT, **NO_THINKING)
    assert (reply.thinking, [*reply.parsed]) == ("", ["name"])


@pytest.mark.parametrize("format", ["qwen", "llama"])
def test_the_prompt_is_that_of_transformers(generators, tool_model, format):
    def conversation(arguments):
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [*QUESTION, turn, {"role": "tool", "content": "<b>9</b> °C"}]

    theirs = transformers.AutoTokenizer.from_pretrained(tool_model(format).parent / "in")
    expected = theirs.apply_chat_template(conversation({"city": "é"}), TOOLS, enable_thinking=False)
    inputs = TemplateInputs(read_tools(TOOLS), {"enable_thinking": False})
    for arguments in {"city": "é"}, '{"city":"\\u00e9"}':
        ours = generators[format]._model.prompt(conversation(arguments), inputs)
        assert ours.ids == expected.input_ids


def test_markup_in_any_text_stays_text(generators):
    model = generators["qwen"]._model

    def laid_out(text):
        call = {"function": {"name": "clock", "arguments": {text: text}}}
        turn = {"role": "assistant", "content": text.replace("/think", ""), "tool_calls": [call]}
        messages = [{"role": "user", "content": text}, turn, {"role": "tool", "content": text}]
        tools = read_tools([{"name": "clock", "description": text}])
        spelled = [
            *map(model.vocabulary.spelling, model.prompt(messages, TemplateInputs(tools)).ids)
        ]
        markup = [it for it in spelled if it.decode(errors="replace") in tags]
        return markup, b"".join(spelled).decode().count(text)

    tags = [*QWEN_TAGS, "<|im_start|>", "<|im_end|>"]
    (markup, count), (harmless, _) = laid_out("".join(tags)), laid_out("a")
    assert (markup, count) == (harmless, 5)


def test_a_template_without_tools_is_told_of_them_and_of_their_calls(generators):
    model = generators["plain"]._model
    first = generators["plain"].generate(QUESTION, tools=TOOLS, tool_choice="clock")
    messages = [*QUESTION, first.message, {"role": "tool", "content": "12"}]
    ids = model.prompt(messages, TemplateInputs(read_tools(TOOLS, "required"))).ids
    text = b"".join(map(model.vocabulary.spelling, ids)).decode()
    assert "Today's, in a city." in text
    assert '{"name": "clock", "arguments": {}}<|im_end|>\n<|im_start|>user\n12' in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": TOOLS}, 'tool_choice "auto" is not supported'),
        ({"tools": TOOLS, "tool_choice": "calendar"}, "'calendar', which is none"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [{"name": 'a"b'}]}, "with a name"),
        ({"tools": [{"type": "custom"}]}, "'custom' is not supported"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "describe an object"),
        (
            {
                "tools": [WEATHER, {"name": "f", "parameters": {"not": {}}}],
                "tool_choice": "required",
            },
            "the tool f cannot be enforced",
        ),
        ({"template_variables": {"messages": []}}, "no template variable"),
    ],
)
def test_bad_tools_are_refused_by_name(generators, options, cause):
    with pytest.raises(AmxError, match=cause):
        generators["plain"].stream(QUESTION, **options)
