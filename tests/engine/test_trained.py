import pytest

from warpsmith.chat import load

pytestmark = pytest.mark.trained


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_answers_sensibly(model):
    engine = load(model, context=512)
    question = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    done = engine.chat(question)
    assert "Paris" in done.text
    assert done.finish_reason == "stop"
    assert "".join(engine.stream(question)) == done.text
    assert "Paris" in engine.chat(question, temperature=0.5, top_k=20, top_p=0.8, seed=0).text

    counting, days = engine.generate(["1, 2, 3, 4, 5,", "Monday, Tuesday, Wednesday,"], max_tokens=6)
    assert counting.text.startswith(" 6, 7")
    assert days.text.startswith(" Thursday")
