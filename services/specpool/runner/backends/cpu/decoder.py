"""From a model's description to the structures that the kernels run."""

import torch

from specpool.models.checkpoint import Checkpoint
from specpool.models.description import Attention, Description, Experts, Fusion, GatedDelta, Layer, Mlp, Rope
from specpool.runner import rope
from specpool.runner.backends.cpu import abi
from specpool.runner.backends.cpu.packing import WeightPacker
from specpool.runner.kv_layout import KvLayout, KvPlace
from specpool.runner.weights.taps import TapWeights, tap_weights


class DecoderBuilder:
    def __init__(self, description: Description, packer: WeightPacker) -> None:
        self._description = description
        self._packer, self._files = packer, packer.files
        self._ropes: dict[Rope, int] = {}

    def build(self, checkpoint: Checkpoint, layout: KvLayout) -> abi.Decoder:
        """The decoder that it returns lacks only its KV."""
        description, packer, files = self._description, self._packer, self._files
        layers = list(map(self._layer, description.layers, layout.places))
        tables = [rope.frequencies(checkpoint.text_config, each) for each in self._ropes]
        ropes = [abi.Rope(packer.keep(frequencies), len(frequencies), scale) for frequencies, scale in tables]
        embedding = packer.table(files.embedding)
        decoder = abi.Decoder(
            embedding=embedding,
            head=packer.table(files.head) if files.head else embedding,
            layers=(abi.Layer * len(layers))(*layers),
            ropes=(abi.Rope * len(ropes))(*ropes),
            final_norm=packer.keep(files.final_norm()),
            kv_groups=layout.groups.count,
            block_floats=layout.block_bytes // 4,
            state_floats=layout.state_floats,
            layer_count=len(layers),
            rope_count=len(ropes),
            adapters=len(packer.adapters),
            epsilon=description.epsilon,
            embedding_scale=description.embedding_scale,
            branch_scale=description.branch_scale,
            activation=abi.Activation(*description.activation),
        )
        decoder.heads, decoder.kv_heads, decoder.head_dim = description.heads
        if delta := description.delta_heads:
            decoder.delta_keys, decoder.delta_values, decoder.delta_key_dim, decoder.delta_value_dim = delta[:4]
            decoder.delta_taps = delta.taps
        if taps := tap_weights(checkpoint, files):
            decoder.taps = self._taps(taps, checkpoint.feature_size)
        if description.fusion:
            decoder.fusion = self._fusion(description.fusion)
        elif description.block:
            norm = self._norm(description.block.feature_norm, description.hidden_size)
            decoder.fusion = abi.Fusion(feature_norm=norm, carries_normed=True)
        return decoder

    def _taps(self, taps: TapWeights, size: int) -> abi.Taps:
        keep = self._packer.keep
        built = abi.Taps(count=len(taps.layers), size=size, epsilon=taps.epsilon)
        built.layers = keep(torch.tensor(taps.layers), torch.int32)
        if taps.norms is not None:
            built.norms, built.norm_size = keep(taps.norms.flatten()), taps.norms.shape[1]
        if taps.projection:
            built.projection = self._packer.for_files(taps.files).matrix(taps.projection)
        return built

    def _fusion(self, fusion: Fusion) -> abi.Fusion:
        built = abi.Fusion(norms_residual=fusion.norms_residual, carries_normed=fusion.carries_normed)
        built.embedding_norm, built.feature_norm = (
            self._norm(name, self._description.hidden_size) for name in fusion[:2]
        )
        if fusion.projection:
            built.projection = self._packer.matrix(fusion.projection)
        return built

    def _layer(self, layer: Layer, place: KvPlace) -> abi.Layer:
        packer, mixer, hidden = self._packer, layer.mixer, self._description.hidden_size
        built = abi.Layer(kv_group=place.group, kv_layer=place.layer)
        built.mixer_norm, built.mlp_norm = self._norm(layer.mixer_norm, hidden), self._norm(layer.mlp_norm, hidden)
        if isinstance(mixer, Attention):
            built.inputs, built.attention = packer.matrix(mixer.query + mixer.key + mixer.value), self._attention(mixer)
        else:
            built.inputs, built.delta = packer.matrix(mixer.inputs), self._gated_delta(mixer)
        built.out = packer.matrix(mixer.out)
        if mixer.gate:
            built.gate = packer.matrix(mixer.gate)
        if isinstance(layer.mlp, Mlp):
            built.mlp = self._mlp(layer.mlp)
        else:
            built.experts = self._experts(layer.mlp)
        if layer.branch_norms:
            built.mixer_branch_norm, built.mlp_branch_norm = (self._norm(name, hidden) for name in layer.branch_norms)
        return built

    def _attention(self, attention: Attention) -> abi.Attention:
        heads, built = self._description.heads, abi.Attention(scale=attention.scale, window=attention.window)
        built.rope = self._ropes.setdefault(attention.rope, len(self._ropes)) if attention.rope else -1
        built.sees_segment = not attention.is_causal
        if attention.head_norms:
            built.query_norm, built.key_norm = (self._norm(name, heads.size) for name in attention.head_norms)
        if attention.sinks:
            built.sinks = self._packer.keep(self._files.read(attention.sinks, (heads.queries,)))
        return built

    def _gated_delta(self, delta: GatedDelta) -> abi.GatedDelta:
        heads, keep, read = self._description.delta_heads, self._packer.keep, self._files.read
        assert heads
        # Each half is padded to whole vectors, by repeating its last row, so that adapters can tell them apart.
        half = torch.arange(heads.values + -heads.values % abi.DEPTH_MULTIPLE).clamp_max(heads.values - 1)
        return abi.GatedDelta(
            rates=self._packer.matrix(
                delta.strength + delta.decay, torch.cat([half, half + heads.values]), form="none"
            ),
            convolution=keep(read(delta.convolution, (heads.channels, 1, heads.taps))[:, 0].T.flatten()),
            decay_rate=keep(read(delta.decay_log, (heads.values,)).float().exp()),
            decay_bias=keep(read(delta.decay_bias, (heads.values,))),
            norm=keep(read(delta.norm, (heads.value_size,))),
        )

    def _mlp(self, mlp: Mlp) -> abi.Mlp:
        return abi.Mlp(self._packer.gated(mlp.gate, mlp.up), self._packer.matrix(mlp.down))

    def _experts(self, experts: Experts) -> abi.Experts:
        mlps = [self._mlp(each) for each in (*experts.experts, experts.shared) if each]
        router = self._packer.matrix(experts.router, form="none")  # it is small, and its rounding changes the route
        return abi.Experts(
            router, (abi.Mlp * len(mlps))(*mlps), len(experts.experts), experts.chosen, experts.renormalizes
        )

    def _norm(self, name: str, size: int) -> int:
        return self._packer.keep(self._files.norm(name, size))
