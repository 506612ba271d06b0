"""Checkpoints with a multi-token prediction head, and transformers' implementation of one."""

import shutil

import torch
from transformers.modeling_layers import MtpModel

from tests.checkpoints import edit_json, edit_tensors, reference_model, write_checkpoint
from tests.ggufs import Model, convert

# transformers' name for each part outside the head's layer, and that in Qwen's files.
QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}
DEEPSEEK_NAMES = "eh_proj", "enorm", "hnorm", "shared_head.norm", "embed_tokens", "shared_head.head"


def add_head(folder):
    """Gives a checkpoint a random head, in the layout of its family's published files. It is like layer 1."""
    generator = torch.Generator().manual_seed(1)

    def edit(tensors):
        is_qwen = any("linear_attn" in name for name in tensors)
        layer, root = ("mtp.layers.0.", "mtp.") if is_qwen else ("model.layers.2.",) * 2
        for name, tensor in list(tensors.items()):
            if ".layers.1." in name:  # the same values in another order
                order = torch.randperm(tensor.numel(), generator=generator)
                tensors[layer + name.split(".layers.1.")[1]] = tensor.flatten()[order].view_as(tensor)
        hidden, dtype = tensors["lm_head.weight"].shape[1], tensors["lm_head.weight"].dtype
        names = QWEN_NAMES.values() if is_qwen else DEEPSEEK_NAMES[:4]
        values = [torch.randn(hidden, 2 * hidden, generator=generator) / (2 * hidden) ** 0.5]
        values += [(not is_qwen) + 0.3 * torch.randn(hidden, generator=generator) for _ in range(3)]
        tensors |= {f"{root}{name}.weight": x.bfloat16().to(dtype) for name, x in zip(names, values, strict=True)}
        if "model.hyper_connection_mixer.hc_norm.weight" in tensors:
            _as_qwen4(tensors, generator)
        if not is_qwen:
            tensors[f"{root}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{root}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        edit_json(folder / "config.json", **{"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1})

    edit_tensors(folder, edit)
    return folder


def _as_qwen4(tensors, generator):
    halves = tensors.pop("mtp.fc.weight").chunk(2, 1)
    tensors |= {
        f"mtp.fc_{part}.weight": x.contiguous() for part, x in zip(("embedding", "hidden"), halves, strict=True)
    }
    for name in [name for name in tensors if name.startswith("model.hyper_connection_mixer.")]:
        tensors[name.replace("model", "mtp", 1)] = tensors[name].flip(0)
    dtype, shape = tensors.pop("mtp.norm.weight").dtype, tensors["model.hyper_connection_mixer.hc_norm.weight"].shape
    tensors["mtp.pre_fc_norm_hidden.weight"] = (0.3 * torch.randn(shape, generator=generator)).bfloat16().to(dtype)


def convert_with_head(folder, scratch):
    """As a GGUF model, whose head is the block after its last."""

    def rename(tensors):
        parts = {f"mtp.{qwen}.": f"blk.2.nextn.{name}." for name, qwen in QWEN_NAMES.items()}
        parts |= {"mtp.norm.": "blk.2.nextn.shared_head_norm.", "mtp.layers.0.": "model.layers.2."}
        parts |= {f"model.layers.2.{name}.": f"blk.2.nextn.{name.replace('.', '_')}." for name in DEEPSEEK_NAMES}
        parts["mtp.hyper_connection_mixer."] = "blk.2.nextn.hc_head."
        if "mtp.fc_hidden.weight" in tensors:
            tensors["mtp.fc.weight"] = torch.cat(
                [tensors.pop(f"mtp.fc_{x}.weight") for x in ("embedding", "hidden")], 1
            )
        for name in list(tensors):
            if old := next(filter(name.startswith, parts), None):
                tensors[parts[old] + name.removeprefix(old)] = tensors.pop(name)

    edit_tensors(shutil.copytree(folder, scratch), rename)
    model = convert(scratch)
    model.metadata |= {f"{model.architecture}.block_count": 3, f"{model.architecture}.nextn_predict_layers": 1}
    return model


def split_off_head(model):
    """The model without its head, and what llama.cpp's converter writes to an `mtp-` file."""
    head = {name: tensor for name, tensor in model.tensors.items() if name.startswith("blk.2.")}
    shared = {name: tensor for name, tensor in model.tensors.items() if not name.startswith("blk.")}
    metadata = {key: value for key, value in model.metadata.items() if "nextn" not in key}
    rest = {name: tensor for name, tensor in model.tensors.items() if name not in head}
    alone = Model(model.architecture, metadata | {f"{model.architecture}.block_count": 2}, rest)
    return alone, Model(model.architecture, model.metadata, shared | head)


def declare_head(model):
    """What transformers needs to know of a head, and reads from few configs."""
    config = model.config
    config.num_mtp_layers, config.mtp_layer_types, config.mtp_mlp_layer_types = 1, ["full_attention"], ["sparse"]
    if hasattr(config, "hc_count"):
        config.mtp_layer_types = ["indexed_attention"]
    if not hasattr(config, "linear_num_key_heads"):
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    return model


@torch.no_grad()
def reference_draft_logits(folder, tokens, drafts):
    """transformers' logits for the token after `tokens`, and then after each of `drafts`."""
    model = declare_head(reference_model(folder))
    head, ids = MtpModel.from_pretrained(model), torch.tensor([[*tokens, *drafts]])
    streams, states = [], []  # Qwen4's head reads all the streams, as they are before the last mix
    for owner in model.model, head.layers[0]:
        if hasattr(owner, "hyper_connection_mixer"):
            owner.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
    hidden = model.model(ids[:, : len(tokens) - 1]).last_hidden_state
    hidden = streams.pop() if streams else hidden
    for stop in range(len(tokens), ids.shape[1] + 1):
        state = head.forward_layer(0, hidden, torch.arange(1, stop)[None], None, input_ids=ids[:, 1:stop])
        hidden = torch.cat([hidden, (streams.pop() if streams else state)[:, -1:]], 1)
        states.append(state[0, -1])
    return model.lm_head(torch.stack(states))


def predictable_texts(count, length, seed=0):
    """A walk around a ring of 23 tokens, which skips one in a tenth of its steps."""
    generator = torch.Generator().manual_seed(seed)
    steps = 1 + (torch.rand(count, length, generator=generator) < 0.1)
    return 3 + (torch.randint(23, (count, 1), generator=generator) + steps.cumsum(1)) % 23


def train_with_head(folder):
    """A hybrid and its head, trained together by transformers on `predictable_texts`."""
    add_head(write_checkpoint(folder, "qwen3_5_text"))
    model = declare_head(reference_model(folder))
    head = MtpModel.from_pretrained(model)
    optimizer = torch.optim.Adam({*model.parameters(), *head.layers.parameters()}, lr=3e-3)
    for step in range(50):
        ids = predictable_texts(8, 16, 1 + step)
        states = [model.model(ids).last_hidden_state]
        for depth in 1, 2:  # the second time on its own state, as in drafting
            positions = torch.arange(depth, ids.shape[1])[None]
            states.append(head.forward_layer(0, states[-1][:, :-1], positions, None, input_ids=ids[:, depth:]))
        pairs = ((model.lm_head(state[:, :-1]).mT, ids[:, 1 + depth :]) for depth, state in enumerate(states))
        optimizer.zero_grad()
        sum(torch.nn.functional.cross_entropy(*pair) for pair in pairs).backward()
        optimizer.step()

    names = QWEN_NAMES | {"mtp_block": "layers.0"}
    parts = ((*name.partition("."), weight) for name, weight in head.layers[0].state_dict().items())
    trained = {f"mtp.{names[part]}.{rest}": weight for part, _, rest, weight in parts}
    model.save_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.update(trained))
    return folder
