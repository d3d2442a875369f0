"""The records in which an architecture says what a layer is made of.

A plan holds no weights. Its strings name transformers' modules: those of a `LayerPlan` lie in the decoder layer, and
the others lie in their plan's `module`.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionPlan:
    """Grouped-query attention."""

    module: str
    query: str
    key: str
    value: str
    output: str
    query_norm: str | None = None  # an RMS norm over each head, before the rotary embedding
    key_norm: str | None = None
    gate: str | None = None  # gives one number for each head, whose sigmoid scales the head's output
    rotary: bool = True  # whether queries and keys get a rotary embedding

    def matrices(self) -> list[str]:
        return [name for name in (self.query, self.key, self.value, self.output, self.gate) if name]


@dataclass(frozen=True)
class ConvolutionPlan:
    """LFM's short causal convolution, with a gate before it and a gate after it."""

    module: str
    input: str
    kernel: str
    output: str

    def matrices(self) -> list[str]:
        return [self.input, self.output]


@dataclass(frozen=True)
class FeedForwardPlan:
    """A gated feed-forward block, which computes down(activation(gate(x)) * up(x))."""

    module: str
    gate: str
    up: str
    down: str
    activation: str

    def matrices(self) -> list[str]:
        return [self.gate, self.up, self.down]


@dataclass(frozen=True)
class ExpertsPlan:
    """A mixture of gated feed-forward blocks, of which a token uses those with the best sigmoid scores."""

    module: str
    router: str
    experts: str
    bias: str | None  # a tensor that is added to the scores for the choice, but not for the weights
    experts_per_token: int
    normalised: bool  # whether the chosen scores are divided by their sum
    scale: float
    activation: str

    def matrices(self) -> list[str]:
        return []  # the router and the experts are not linear modules


@dataclass(frozen=True)
class LayerPlan:
    """A mixer, which reads earlier tokens, and then a feed-forward block. Each adds to the residual stream.

    All norms are RMS norms. Each half has one on its input, and may have one on its output.
    """

    mixer_norm: str
    mixer: AttentionPlan | ConvolutionPlan
    feed_forward_norm: str
    feed_forward: FeedForwardPlan | ExpertsPlan
    norm_after_mixer: str | None = None
    norm_after_feed_forward: str | None = None

    def matrices(self) -> list[str]:
        """The paths of the layer's linear modules."""
        return [f"{half.module}.{name}" for half in (self.mixer, self.feed_forward) for name in half.matrices()]

    def norms(self) -> list[str]:
        """The paths of the layer's norms."""
        paths = [self.mixer_norm, self.feed_forward_norm, self.norm_after_mixer, self.norm_after_feed_forward]
        if isinstance(self.mixer, AttentionPlan) and self.mixer.query_norm:
            paths += [f"{self.mixer.module}.{name}" for name in (self.mixer.query_norm, self.mixer.key_norm)]
        return [path for path in paths if path]


@dataclass(frozen=True)
class ModulationPlan:
    """How the noise level gives each layer a scale, a shift and a gate. The paths lie in the decoder."""

    linears: tuple[str, ...]  # they follow each other, with a SiLU between any two
    layer_offsets: str  # a tensor [layers, 3 * hidden], whose rows are added to their result


@dataclass(frozen=True)
class FeedbackPlan:
    """How a step reads what the last one believed: down(silu(up(norm(x)))). The paths lie in the decoder."""

    norm: str
    up: str
    down: str


@dataclass(frozen=True)
class UniformDiffusionPlan:
    """A model that writes by denoising blocks of uniformly random tokens. `model/conditioning.py` has the terms."""

    block_size: int
    vocab_size: int  # the tokens that it draws from, which are the first rows of its embeddings and its head
    modulation: ModulationPlan | None
    feedback: FeedbackPlan | None
