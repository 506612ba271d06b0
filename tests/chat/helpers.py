from warpsmith.chat.template import ChatTemplate


def rendered(tokenizer, messages, context=None, **variables):
    return ChatTemplate(tokenizer.templates, tokenizer.special_tokens).render(messages, variables, context)


def chat_ids(tokenizer, messages, **variables):
    """A conversation's prompt, tokenized in one piece and with no cache."""
    return tokenizer.start_chat(tokenizer.encode_rendered(rendered(tokenizer, messages, **variables)))
