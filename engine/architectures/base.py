"""What the file of an architecture, or of a family of vision models, must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from torch import Tensor

from .plans import LayerPlan, UniformDiffusionPlan


class GGUFMetadata(Protocol):
    """A GGUF file's facts about its model. Keys leave out the architecture's prefix, and values are checked."""

    norm_eps: float
    rope: dict[str, Any]  # as transformers' `rope_parameters`
    is_convolution: list[bool]  # for each layer

    def count(self, key: str, default: int | None = None, may_be_zero: bool = False) -> int:
        """A positive integer. Without a default, the file must have it."""

    def number(self, key: str, default: float | None = None) -> float:
        """A positive float."""

    def flags(self, key: str) -> list[bool]:
        """One flag for each layer."""

    def has_key(self, key: str) -> bool:
        """Whether the file has this key."""

    def has_tensor(self, suffix: str) -> bool:
        """Whether any tensor's name ends so."""

    def unsupported(self, feature: str) -> Exception:
        """The error for a file that has a feature which we don't read."""


@dataclass(frozen=True)
class GGUFLayout:
    """How llama.cpp stores an architecture's tensors. Names leave out ".weight" and ".bias" where both sides agree."""

    name: str  # the file's general.architecture
    layer_tensors: Mapping[str, str]  # from a path in a decoder layer to the name after "blk.N."
    final_norm: str = "output_norm"
    # Whether the rows of the query and key matrices are reordered, so that the two dimensions of a rotary pair are
    # neighbours. In transformers they lie half a head apart.
    interleaves_rotary_pairs: bool = False
    scaled_frequencies: str = "inv_freq"  # the rotary module's buffer that the tensor rope_freqs divides

    def interleaves(self, stored_name: str) -> bool:
        """Whether a file's tensor of this name has its rows in that order."""
        return self.interleaves_rotary_pairs and stored_name.split(".")[-2] in ("attn_q", "attn_k")


class Architecture(ABC):
    """A causal language model that the fast backends can run."""

    model_type: ClassVar[str]
    final_norm: ClassVar[str]
    gguf: ClassVar[GGUFLayout | None] = None

    @abstractmethod
    def layer(self, config: Any, index: int) -> LayerPlan:
        """What the layer of this index is made of."""

    def uniform_diffusion(self, config: Any) -> UniformDiffusionPlan | None:
        """How the model denoises random tokens, or None if it predicts each next token, as most do."""
        return None

    def rotary_name(self, decoder: Any) -> str:
        """The name of the decoder's module that computes the rotary angles."""
        return "rotary_emb"

    def fix_config(self, config: Any) -> None:  # noqa: B027 (most configs have no quirks)
        """Rewrite, in place, the settings of published configs that transformers would misread."""

    def fix_decoder(self, decoder: Any) -> None:  # noqa: B027
        """Correct, in place, what transformers has built from a config that `fix_config` had not seen."""

    def gguf_settings(self, metadata: GGUFMetadata) -> dict[str, Any]:
        """The settings of a GGUF file's config, beyond the sizes that all architectures share."""
        return {}


class Tile(NamedTuple):
    """What a vision encoder reads at once: an image, or one of the pieces that the processor has cut it into."""

    inputs: dict[str, Tensor]  # the arguments of `get_image_features`
    token_count: int
    prompt_index: int | None = None  # the prompt that it belongs to, where the processor says so


@dataclass(frozen=True)
class VisionFamily:
    """Vision models that wrap a language model in the same way, and whose processors give the same tensors."""

    model_types: tuple[str, ...]
    language_model: str  # the name of the language model's decoder in the base model
    inputs: tuple[str, ...]  # the processor's outputs that describe images
    tiles: Callable[..., Iterator[Tile]]  # takes the config and those outputs, and yields in the placeholders' order


ARCHITECTURES: dict[str, Architecture] = {}
VISION_FAMILIES: dict[str, VisionFamily] = {}
_Class = TypeVar("_Class", bound=type[Architecture])


def register(architecture: _Class) -> _Class:
    """A class decorator that makes an architecture known by its `model_type`."""
    ARCHITECTURES[architecture.model_type] = architecture()
    return architecture


def register_vision(family: VisionFamily) -> None:
    VISION_FAMILIES.update(dict.fromkeys(family.model_types, family))
