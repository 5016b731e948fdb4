"""Seeded sentences that a model can copy but cannot guess."""

import random

_ADJECTIVES = """amber ancient bitter brave broken careful clever copper crooked distant dusty eager
faint famous frozen gentle golden heavy hidden hollow humble idle lonely loyal narrow nervous
orange patient polite proud purple quiet restless rusty silent silver sleepy stubborn tiny weary"""
_NOUNS = """anchor baker barrel basket bell bridge candle captain castle clock curtain doctor drum
engine falcon farmer fiddle fox garden hammer harbor kettle ladder lantern meadow mirror orchard
otter painter pebble pilot rabbit ribbon sailor shepherd spider tailor tower violin wagon"""
_VERBS = """admires answers borrows carries chases circles counts crosses follows forgets greets
guards hides ignores lifts mends misses paints polishes praises remembers rescues shakes sketches
teaches trades visits warns watches weighs"""
_LINKS = "above across behind below beside beyond inside near past under"
ADJECTIVES, NOUNS, VERBS, LINKS = (words.split() for words in (_ADJECTIVES, _NOUNS, _VERBS, _LINKS))


def sentence(rng: random.Random, subject: str | None = None) -> str:
    def thing() -> str:
        return f"{rng.choice(ADJECTIVES)} {rng.choice(NOUNS)}"

    opening = subject or thing()
    return f"The {opening} {rng.choice(VERBS)} a {thing()} {rng.choice(LINKS)} the {thing()}."
