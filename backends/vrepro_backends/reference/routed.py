"""The check's traffic for prefill and decode servers, so that its tokens are decoded after a transfer."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from . import traffic

AFTER_A_TRANSFER = "decode after a transfer"
_LENGTHS = (5, 21, 53)  # Within a block of the cache, and across the ends of some.


def send(
    router: traffic.Client, vocabulary: int, length: int, texts: list[str], seed: int
) -> list[traffic.Sequence]:
    """None asks for its prompt's logprobs, since a decode server would then compute the prompt itself."""
    generator = random.Random(seed)

    def complete(prompt: Any) -> traffic.Sequence:
        """A request has one transfer, and so one prompt. A salt of its own keeps it from a cached prefix."""
        [choice] = router.complete(prompt, cache_salt=uuid.uuid4().hex)
        return traffic.sequence_of(choice, {0: "prefill"}, AFTER_A_TRANSFER)

    drawn = [traffic.draw(generator, vocabulary, min(count, length)) for count in (length, *_LENGTHS)]
    with ThreadPoolExecutor(len(drawn)) as pool:
        return list(pool.map(complete, [*drawn, *texts]))
