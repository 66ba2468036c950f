"""Holds two conversations with the official client, and checks that each second turn hits the cache."""

import argparse
import secrets
import sys

import openai
from openai.types import CompletionUsage
from openai.types.chat import ChatCompletionMessageParam, ChatCompletionToolParam

Messages = list[ChatCompletionMessageParam]
MAX_TOKENS = 8


def ask(
    client: openai.OpenAI,
    model: str,
    messages: Messages,
    stream: bool,
    tools: list[ChatCompletionToolParam] | None = None,
) -> tuple[str, int]:
    """Returns the answer, and the prompt tokens that the engine had cached."""
    # The model sees the tools but may not call them, so the engine needs no parser for calls.
    with_tools = {"tools": tools, "tool_choice": "none"} if tools else None
    usage: CompletionUsage | None = None
    if stream:
        answer = ""
        for chunk in client.chat.completions.create(
            model=model,
            messages=messages,
            max_tokens=MAX_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=with_tools,
        ):
            answer += "".join(choice.delta.content or "" for choice in chunk.choices)
            usage = chunk.usage or usage
    else:
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=MAX_TOKENS, extra_body=with_tools
        )
        answer, usage = reply.choices[0].message.content or "", reply.usage
    if usage is None or usage.prompt_tokens_details is None:
        sys.exit("The reply has no cached_tokens; start vLLM with --enable-prompt-tokens-details.")
    return answer, usage.prompt_tokens_details.cached_tokens or 0


def converse(client: openai.OpenAI, model: str, stream: bool) -> None:
    # The random start keeps earlier runs from warming the first turn.
    notes = f"{secrets.token_hex(8)} " + "A river carries water from the hills to the sea. " * 20
    messages: Messages = [
        {"role": "system", "content": notes},
        {"role": "user", "content": "What is a river?"},
    ]
    answer, first = ask(client, model, messages, stream)
    messages += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Go on."}]
    _, second = ask(client, model, messages, stream)
    print(f"stream={stream}: {answer!r}; cached tokens {first}, then {second}")
    if second <= first:
        sys.exit("The second turn did not hit the cache.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="Warmpath's address, such as http://127.0.0.1:8080")
    client = openai.OpenAI(base_url=f"{parser.parse_args().url}/v1", api_key="unused")
    model = client.models.list().data[0].id
    for stream in (False, True):
        converse(client, model, stream)
    try:
        ask(client, "no-such-model", [{"role": "user", "content": "Hello"}], stream=False)
    except openai.NotFoundError as error:
        print(f"unknown model: NotFoundError, code {error.code}")
    else:
        sys.exit("An unknown model raised nothing.")


if __name__ == "__main__":
    main()
