"""`apply NAME`: whose work a name stands for."""

from tests.operator.test_prune import works
from tests.support.machine import repository


async def test_a_name_that_two_people_show_is_refused_though_one_has_no_work(team, model, operator):
    repo = repository(team.workspace)
    peer, ada, other = await team.peer(), await team.person("ada"), await team.person("Ada")
    hello = await ada.says("Hello.")
    (await model.asked("Hello.")).says("Hello.")
    await ada.outcome_of(hello)
    await works(other, model, "Edit it.", "echo two > app.py")
    await peer.has_settled_all()

    refused = await operator.tries("apply", "ada")

    assert (refused.code, (repo / "app.py").read_text()) == (1, "one\n")
    assert f"dm:{ada.principal}" in refused.err
    assert "app.py" in await operator.runs("apply", f"dm:{other.principal}")
