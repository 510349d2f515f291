"""An agent on smolagents. It calls tools, and runs no code that the model writes."""

from smolagents import OpenAIServerModel, ToolCallingAgent, tool


@tool
def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


def solve(base_url, api_key, model, prompt, answer):
    llm = OpenAIServerModel(model, api_base=base_url, api_key=api_key)
    agent = ToolCallingAgent(tools=[add], model=llm, max_steps=2, verbosity_level=-1)
    return float(str(agent.run(prompt[-1]["content"])).strip() == str(answer))
