"""The page state, from which every view and download is derived.

page.js owns the state and sends it after each user action. The server renders the newest state and returns it with the
views, so the browser can detect stale views. The server's `SessionState` is only a cache.
"""

from pydantic import BaseModel, Field, ValidationError

from deixis_core.errors import UserError


class ExemplarBox(BaseModel, frozen=True):
    """A box that the user has marked in the upload `image`: x1, y1, x2, y2 as fractions of its size."""

    image: str
    box: tuple[float, float, float, float]


class PageState(BaseModel, frozen=True):
    """The values of the page's controls.

    Attributes:
        image: The upload's path. It is sent as text, because Gradio raises on a file input that no longer exists.
        texts: The expressions that were last submitted, one per line.
        exemplars: The boxes of the example prompt, which can be in other images.
        revision: Incremented on each action, so that repeating a failed query also triggers a change event.
    """

    image: str = ""
    texts: str = ""
    exemplars: tuple[ExemplarBox, ...] = ()
    threshold: float = Field(default=0, ge=0, le=1)
    layer: int = 1
    revision: int = 0

    @property
    def query(self) -> tuple[object, ...]:
        """The fields that the model's output depends on."""
        return self.image, self.texts, self.exemplars


def parse_page_state(text: str | None) -> PageState:
    try:
        return PageState.model_validate_json(text or "{}")
    except ValidationError:
        raise UserError("The page sent an invalid state. Reload the page.") from None
