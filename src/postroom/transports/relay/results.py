"""Turns what a server said into results, with the evidence."""

from postroom.model.outcome import Outcome, Reply, Result
from postroom.policy.replies import Verdict, classify
from postroom.smtp.response import Response


def verdict_on(response: Response, after_acceptance: bool = False, relay: bool = True) -> Verdict:
    return classify(
        response.phase,
        response.code,
        response.status,
        response.text,
        after_acceptance=after_acceptance,
        relay=relay,
    )


def result_of(
    response: Response, host: str | None, tls: str | None, verdict: Verdict | None = None
) -> Result:
    """`verdict` is for where the response alone does not decide."""
    verdict = verdict or verdict_on(response)
    code = None if response.code is None else str(response.code)
    permanent = verdict.outcome is Outcome.REJECTED
    reply = Reply(code, response.status, response.text, permanent, response.phase, host)
    return Result(verdict.outcome, reply, verdict.scope, tls=tls)
