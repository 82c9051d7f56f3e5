"""A plain chat template for base models, whose tokenizers have none."""

from transformers import PreTrainedTokenizerBase

from trl_ext.models.tokens import special_ends

# The generation prompt stops before the space that opens an answer. Tokenizers split there, so the prompt's tokens
# are a prefix of the whole conversation's, whatever the answer starts with.
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ ' ' + message['content'] + (eos_token or sep_token) }}{% endgeneration %}"
    "{% else %}"
    "{{ ' ' + message['content'] + '\\n' }}"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def ensure_chat_template(tokenizer: PreTrainedTokenizerBase) -> None:
    """Give `tokenizer` a plain `User: ...` / `Assistant: ...` template, unless it has one. It is saved with it.

    Answers end with the EOS token (the separator token for BERT-like tokenizers) and carry the generation markers
    that `assistant_only_loss` needs.
    """
    if tokenizer.chat_template:
        return
    if tokenizer.eos_token is None and tokenizer.sep_token is None:
        raise ValueError("The tokenizer has no chat template, and no EOS token to end answers with. Set `eos_token`.")
    # Chats are tokenised without added special tokens, so the template must write the one the model expects first.
    opening = special_ends(tokenizer)[0]
    openers = {tokenizer.cls_token_id: "{{ cls_token }}", tokenizer.bos_token_id: "{{ bos_token }}"}
    tokenizer.chat_template = (openers.get(opening[0], "") if opening else "") + _TEMPLATE
