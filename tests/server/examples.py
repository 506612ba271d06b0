"""Each client's first examples of a tool and of structured output. `frameworks.py` runs them: python examples.py NAME.

Only the environment's base URL points them at the server. Each tool example checks that the tool ran.
"""

import json
import os
import sys
from pathlib import Path

from pydantic import BaseModel

MODEL = "local"
RULES = "You have tools. To use one, reply with <|tool_call|> and then a JSON list of the calls."
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]
FAIR = [{"role": "user", "content": "Extract the event: Alice and Bob are going to a science fair on Friday."}]
cities = []


class Event(BaseModel):
    name: str
    day: str
    participants: list[str]


class Place(BaseModel):
    city: str


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    cities.append(city)
    return "It is 17 degrees."


def check(*events):
    assert set(cities) == {"Oslo"}, cities
    assert all("Bob" in event.participants for event in events), events


def with_openai():
    import openai

    client, tool = (
        openai.OpenAI(),
        openai.pydantic_function_tool(Place, name="get_weather", description="Get the weather."),
    )
    [choice] = client.chat.completions.parse(
        model=MODEL, messages=[{"role": "system", "content": RULES}, *WEATHER], tools=[tool]
    ).choices
    get_weather(choice.message.tool_calls[0].function.parsed_arguments.city)
    [call] = client.responses.parse(model=MODEL, instructions=RULES, input=WEATHER, tools=[tool]).output
    get_weather(call.parsed_arguments.city)
    check(
        client.chat.completions.parse(model=MODEL, messages=FAIR, response_format=Event).choices[0].message.parsed,
        client.responses.parse(model=MODEL, input=FAIR, text_format=Event).output_parsed,
    )


def with_anthropic():
    import anthropic

    client, asked = anthropic.Anthropic(), {"model": MODEL, "max_tokens": 200}
    tools = [anthropic.beta_tool(get_weather)]
    client.beta.messages.tool_runner(system=RULES, messages=WEATHER, tools=tools, **asked).until_done()
    assert client.messages.count_tokens(model=MODEL, messages=FAIR).input_tokens > 10
    check(client.messages.parse(messages=FAIR, output_format=Event, **asked).parsed_output)


def with_pydantic_ai():
    from pydantic_ai import Agent

    Agent(f"openai:{MODEL}", instructions=RULES, tools=[get_weather]).run_sync(WEATHER[0]["content"])
    check(
        *(
            Agent(f"{api}:{MODEL}", output_type=Event).run_sync(FAIR[0]["content"]).output
            for api in ("openai", "openai-chat")
        )
    )


def with_openai_agents():
    from agents import Agent, Runner, function_tool

    Runner.run_sync(Agent(name="Weather", instructions=RULES, tools=[function_tool(get_weather)]), WEATHER)
    check(Runner.run_sync(Agent(name="Events", output_type=Event), FAIR).final_output)


def with_langchain():
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    create_agent(f"openai:{MODEL}", tools=[get_weather], system_prompt=RULES).invoke({"messages": WEATHER})
    check(
        *(
            init_chat_model(f"{api}:{MODEL}").with_structured_output(Event).invoke(FAIR)
            for api in ("openai", "anthropic")
        )
    )


def with_litellm():
    import litellm

    function = {"name": "get_weather", "description": "Get the weather.", "parameters": Place.model_json_schema()}
    messages, tools = [{"role": "system", "content": RULES}, *WEATHER], [{"type": "function", "function": function}]
    message = litellm.completion(f"openai/{MODEL}", messages, tools=tools).choices[0].message
    [call] = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": get_weather(**json.loads(call.function.arguments))}
    litellm.completion(f"openai/{MODEL}", [*messages, message, result], tools=tools)
    text = litellm.completion(f"openai/{MODEL}", FAIR, response_format=Event).choices[0].message.content
    check(Event.model_validate_json(text))


def with_lm_eval():
    import lm_eval

    capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Norway": "Oslo"}
    rows = [{"country": country, "cities": list(capitals.values()), "right": at} for at, country in enumerate(capitals)]
    Path("capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "capitals.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "The capital of {{country}} is",
        "doc_to_choice": "cities",
        "doc_to_target": "right",
    }
    arguments = f"model={MODEL},base_url={os.environ['OPENAI_BASE_URL']}/completions"
    found = lm_eval.simple_evaluate("local-completions", arguments, [task], batch_size=8, torch_random_seed=None)
    assert found["results"]["capitals"]["acc,none"] == 1, found["results"]


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"]()
