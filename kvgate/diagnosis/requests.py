"""What requests alone can tell of a loss that a lone, cold request shows."""

from collections.abc import Sequence
from functools import partial
from statistics import fmean

from kvgate.diagnosis.case import Case
from kvgate.diagnosis.conditions import CHUNKS
from kvgate.diagnosis.damage import WINDOW
from kvgate.diagnosis.passages import Passage
from kvgate.servers import Client, RequestError
from kvgate.workloads.drift.methods import Tops, portable

_OPENING = 8
_MOST_STEPS = 2048
_DOCUMENTS = 2


def search(case: Case) -> None:
    """Each step looks at the worst document so far, and at one that no step has used."""
    passages = [case.surveyed[0], *case.fresh(1, _shape(case.surveyed[0]))]
    case.step("confirming that on another document", positions=2 * len(passages[1].text))
    if (again := case.bench.kl(case.arm, passages[1:])) <= case.limit:
        case.find(
            "Not every document shows it, so its phase and position could not be told.",
            f"On another document the KL is {again:.2g}.",
        )
        return
    _phase(case, passages)
    _onset(case, passages)
    _chunks(case, passages)


def search_far(case: Case) -> bool:
    """Decode for longer, and say whether that shows a loss."""
    if case.far[1] <= case.near[1]:
        return False
    case.step(f"decoding for {case.far[1]:,} positions", positions=2 * case.far[1])
    onsets = []
    for _ in range(_DOCUMENTS):
        (passage,) = case.fresh(1, case.far)
        series = case.bench.series(case.arm, passage)
        if fmean(series) <= case.limit:
            evidence = f"Over {len(series):,} positions the mean KL is {fmean(series):.2g}."
            case.find("A longer decode shows no more.", evidence)
            return False
        # The point that best parts the positions within the limit from those beyond it.
        gaps = [min(kl - case.limit, case.limit) for kl in series]
        onsets.append(len(passage.prompt) + min(range(len(gaps)), key=lambda n: sum(gaps[:n])))
    case.find(
        "It goes wrong later in a long decode.",
        f"Over {len(series):,} positions the mean KL is {fmean(series):.2g}, on a second document.",
        found=True,
        needs=[],
    )
    evidence = f"The KL rises at {onsets[0]:,} on one document, and at {onsets[1]:,} on the other."
    if max(onsets) - min(onsets) > WINDOW:
        case.find("Where it begins could not be told.", evidence)
    else:
        sentence = f"It shows from about position {min(onsets):,}"
        case.find_position(sentence, evidence, min(onsets), is_exact=False)
    late = _at(passage, min(max(onsets) + WINDOW, len(passage.prompt) + len(series) - WINDOW))
    kl = case.bench.kl(case.arm, [late])
    evidence = f"After a prefill of {len(late.prompt):,} tokens, the KL is {kl:.2g}."
    if kl <= case.limit:
        case.find("It comes from decode alone.", evidence, phase="decode")
    else:
        case.find("It comes with the length, in whichever phase that is reached.", evidence)
    return True


def _phase(case: Case, passages: Sequence[Passage]) -> None:
    untold = "Whether it comes from prefill or decode could not be told."
    length = len(passages[0].prompt)
    if not case.bench.forces(case.arm):
        case.find(untold, "This server has no forced decoding.")
        return
    if length > _MOST_STEPS:
        case.find(untold, f"Decoding {length:,} tokens would take too long. Try a shorter length.")
        return
    case.step("reading by decode alone, and by prefill alone", positions=2 * (length + 2 * WINDOW))
    decoded = [case.bench.kl(case.arm, [each], how=partial(_decoded, case)) for each in passages]
    evidence = f"On two documents the KL is {_both(decoded)} by decode alone"
    if max(decoded) <= case.limit:
        case.find("It comes from prefill alone.", f"{evidence}.", phase="prefill")
        return
    try:
        how = partial(_prefilled, case)
        prefilled = [case.bench.kl(case.arm, [each.first(WINDOW)], how=how) for each in passages]
    except RequestError as error:
        if "nothing proves" not in str(error):
            raise
        case.find(untold, f"{evidence}. Prefill alone needs a prefix cache.")
        return
    evidence += f", and {_both(prefilled)} by prefill alone."
    if min(decoded) > case.limit >= max(prefilled):
        case.find("It comes from decode alone.", evidence, phase="decode")
    elif min(*decoded, *prefilled) > case.limit:
        case.find("It comes from both prefill and decode.", evidence, phase="both")
    else:
        case.find(untold, evidence)


async def _decoded(case: Case, client: Client, passage: Passage) -> Tops:
    whole = Passage(passage.prompt[:_OPENING], passage.prompt[_OPENING:] + passage.text)
    return (await case.bench.read(client, whole))[1 - len(passage.text) :]


async def _prefilled(case: Case, client: Client, passage: Passage) -> Tops:
    return (await portable(client, *passage, case.settings.top)).tops


def _onset(case: Case, passages: Sequence[Passage]) -> None:
    """Halve the prompt's length on one document, and then try both ends on the other."""
    # The portable method needs a hit, and so a prompt of some blocks.
    block = case.bench.attested[case.arm.key].block_size or WINDOW
    least = 1 if case.bench.forces(case.arm) else max(4, 2 * block // WINDOW)
    sound, hit = least - 1, len(passages[0].prompt) // WINDOW
    steps = hit.bit_length() + 2
    case.step("halving the length", positions=2 * steps * WINDOW)

    def kl(passage: Passage, windows: int) -> float:
        return case.bench.kl(case.arm, [_at(passage, windows * WINDOW)])

    while hit - sound > 1:
        middle = (sound + hit) // 2
        sound, hit = (sound, middle) if kl(passages[0], middle) > case.limit else (middle, hit)
    after = kl(passages[1], hit)
    before = kl(passages[1], sound) if sound >= least else None
    evidence = (
        f"On a document that the search did not use, the KL is {after:.2g} from {hit * WINDOW:,}"
    )
    evidence += "." if before is None else f", and {before:.2g} in the {WINDOW} positions before."
    if after <= case.limit or (before or 0) > case.limit:
        case.find("Where it begins could not be told.", evidence)
    elif before is None:
        case.find("It shows at the shortest length that was tried.", evidence)
    else:
        sentence = f"It shows from about position {hit * WINDOW:,}"
        case.find_position(sentence, evidence, hit * WINDOW, is_exact=False)


def _chunks(case: Case, passages: Sequence[Passage]) -> None:
    length = len(passages[0].prompt)
    chunk = case.bench.attested[case.arm.key].chunk or case.arm.chunk_size
    lone = "A lone request shows it"
    if not case.bench.forces(case.arm):
        case.find("It needs no batch. Without forced decoding, every reading is a hit.", f"{lone}.")
    elif case.arm.url and not (chunk and chunk >= length):
        case.find("It needs no batch or prefix hit.", f"{lone}. A URL's chunks cannot be changed.")
    elif not chunk or chunk >= length or case.diagnosis.phase in ("decode", "both"):
        case.find("It needs no batch, prefix hit or chunked prefill.", f"{lone}.", needs=[])
    else:
        case.step("prefilling at once", starts=1, positions=2 * len(passages[0].text))
        whole = case.arm.model_copy(update={"chunk_size": 2 * length, "variant": "unchunked"})
        kl = case.bench.kl(whole, passages)
        evidence = f"{lone}. In one chunk in place of chunks of {chunk:,}, the KL is {kl:.2g}."
        if case.bench.attested[whole.key].chunk == chunk:
            case.find("It needs no batch or prefix hit.", f"{lone}. Its args fix its chunks.")
        elif kl <= case.limit:
            case.find("It needs a chunked prefill.", evidence, needs=[CHUNKS])
        else:
            case.find("It needs no batch, prefix hit or chunked prefill.", evidence, needs=[])


def _at(passage: Passage, length: int) -> Passage:
    tokens = passage.prompt + passage.text
    return Passage(tokens[:length], tokens[length:]).first(WINDOW)


def _shape(passage: Passage) -> tuple[int, int]:
    return len(passage.prompt), len(passage.text) - 1


def _both(kls: Sequence[float]) -> str:
    return " and ".join(f"{kl:.2g}" for kl in kls)
