"""Confidence intervals."""

from statistics import NormalDist

_T_95_FEW_DEGREES = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445, 5: 2.570582, 6: 2.446912}


def t_95(degrees: int) -> float:
    """The half-width, in standard errors, of a 95% interval under Student's t."""
    if degrees in _T_95_FEW_DEGREES:
        return _T_95_FEW_DEGREES[degrees]
    # The Cornish-Fisher expansion about the normal quantile, good to 1e-4 from here on.
    z = NormalDist().inv_cdf(0.975)
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term * degrees**-power for power, term in enumerate(terms, 1))
