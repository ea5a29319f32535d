"""The pages of the layers with a window. They come as a sequence reaches them, and go back once it has passed them.

A prefix hit needs the pages of one window before its end. So besides those that a sequence holds when it finishes, a
window's worth stays cached at the end of its prompt, and where it parted from a cached text.
"""

from latentserve.model.layers.kv_cache import NULL_PAGE
from latentserve.service.engine.scheduling.page_pool import PagePool
from latentserve.service.engine.scheduling.sequence import Sequence

SLACK = 64  # tokens before a prompt's end at which the next turn may part from it, as when a template drops reasoning


class WindowPages:
    def __init__(self, num_pages: int, page_size: int, window: int) -> None:
        """`window` is the longest of any layer."""
        self.pool, self.window = PagePool(num_pages, page_size), window
        blank = self.pool.allocate()
        assert blank == NULL_PAGE

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / (self.pool.num_pages - 1)

    def first_needed(self, token: int) -> int:
        """The first page that this token, or any later one, can see."""
        return max(0, token - self.window + 1) // self.pool.page_size

    def lacking(self, sequence: Sequence, tokens: int) -> int:
        return max(0, self.pool.pages_for(tokens) - len(sequence.window_pages))

    def grow(self, sequence: Sequence, tokens: int) -> None:
        """Towards room for so many tokens, as far as there are pages."""
        count = min(self.lacking(sequence, tokens), self.pool.available)
        sequence.window_pages += [self.pool.allocate() for _ in range(count)]

    def adopt(self, sequence: Sequence, keys: list[bytes]) -> None:
        """`keys` are those of its cached prefix."""
        sequence.given_back = first = min(self.first_needed(sequence.rows_cached), len(keys))
        shared = [self.pool.share(self.pool.cached[key].page) for key in keys[first:]]
        sequence.window_pages = [NULL_PAGE] * first + shared

    def slide(self, sequence: Sequence) -> None:
        prompt, size = len(sequence.request.prompt), self.pool.page_size
        for index in range(sequence.given_back, self.first_needed(sequence.rows_cached)):
            page, sequence.window_pages[index] = sequence.window_pages[index], NULL_PAGE
            sequence.given_back = index + 1
            near = (self.first_needed(end - SLACK) <= index < end // size for end in (prompt, sequence.parting))
            if index < sequence.shared_rows // size or any(near):
                self.pool.release([page])
            else:
                self.pool.discard(page)

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.window_pages[sequence.given_back :])
        sequence.window_pages, sequence.given_back = [], 0

    def audit(self, sequences: list[Sequence]) -> None:
        self.pool.audit([NULL_PAGE, *(page for one in sequences for page in one.window_pages[one.given_back :])])
