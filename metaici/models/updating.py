"""A model after further data, and the notes that still hold for it."""

from dataclasses import replace

from metaici._util.errors import FitError
from metaici._util.notes import PassingNote, PoorDataNote
from metaici._util.threads import serial_blas
from metaici.data.episode import Episode
from metaici.data.excitation import SHORTEST, shortcomings
from metaici.estimation.posterior import mixture
from metaici.estimation.windows import Table
from metaici.learners.context.loop_update import update_loop
from metaici.learners.network.adaptation import condition
from metaici.learners.online.tracker import Cause, Tracker
from metaici.learners.online.updating import update
from metaici.models.acceptance import M, accept, announce, check_loop, loop_of
from metaici.models.parameters import identifiability_notes
from metaici.models.uncertainty import unsettled
from metaici.operators.network import Network
from metaici.systems.profile import leading

CHANGES = {
    Cause.PARAMETERS: "The plant has changed: its later data contradicted the earlier model. The model is that of the "
    "plant since the change, and earlier data count for little.",
    Cause.LOAD: "A load that the model does not have began to act on the inputs. It was estimated beside the plant and "
    "is not part of the model. If it lasts, fit the model again on data that hold it.",
    Cause.NOISE: "Some later data were noisier than the model expects, or the model cannot explain them. They were "
    "given less weight. If that lasts, fit the model again.",
}
DIVERGES = (
    "The model's closed loop diverges when it runs on past the data. Do not use the model yet: update it with more "
    "data, and check that the episodes have the controller that they ran under."
)


def updated(model: M, task: list[Episode], found: list[str], forgetting: float) -> M:
    """Return the model with these checked episodes folded in. `found` holds the warnings from checking them."""
    if isinstance(model.operator, Network):
        new = accept(type(model), condition(model.weights, task, forgetting), task, found, earlier=model)
    elif model.operator.kind == "loop":
        weights = update_loop(model.weights, Table.of(task, as_loop=True), forgetting)
        new = accept(type(model), weights, task, found, earlier=model)
    else:
        new = _filtered(model, task, found, forgetting)
    notes = tuple(dict.fromkeys([*_notes_that_hold(model.notes, task), *new.notes]))
    return replace(new, notes=notes, controller=new.controller or model.controller, names=new.names or model.names)


def _filtered(model: M, task: list[Episode], found: list[str], forgetting: float) -> M:
    """Return the model after the online filter has run through the episodes, with the notes that they give rise to."""
    structures, last = [(share, own.weights, own.profile) for share, own in model.structures()], leading(task)
    with serial_blas(model.weights.theta.size):
        results = update(structures, task, forgetting)
    profile, *others = (result.profile.extend(task, model.controller) for result in results)
    weights = mixture([(result.probability, result.weights) for result in results])
    new = replace(
        model,
        weights=weights,
        controller=last.controller,
        profile=profile,
        names=last.names,
        other_profiles=tuple(others),
    )
    changes = [*map(PassingNote, change_notes(results[0].tracker))]
    renewed = [*filter(None, [*identifiability_notes(weights), unsettled(new)])]
    if last.controller is not None:
        try:
            renewed += check_loop(loop_of(new), last.referenced)
        except FitError:  # Just after a change the estimate is rough, and refusing it would lose these data.
            renewed.append(DIVERGES)
    # A change that the model has noted already needs no further warning.
    fresh = [note for note in changes if note not in model.notes]
    new = announce(new, [*found, *fresh, *map(PassingNote, renewed)], task)
    return replace(new, notes=(*new.notes, *changes))


def _notes_that_hold(notes: tuple[str, ...], task: list[Episode]) -> list[str]:
    """Return those of a model's notes that further episodes have not put out of date."""
    kept = [note for note in notes if not isinstance(note, PassingNote)]
    if any(isinstance(note, PoorDataNote) for note in kept):
        is_rich = min(episode.steps for episode in task) >= SHORTEST and not shortcomings(task)
        return [note for note in kept if not (is_rich and isinstance(note, PoorDataNote))]
    return kept


def change_notes(tracker: Tracker) -> list[str]:
    """Return a sentence for each kind of change that the online filter has found."""
    return [sentence for cause, sentence in CHANGES.items() if tracker.has_found(cause)]
