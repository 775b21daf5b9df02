"""A job with an image goes only to a node that has Apptainer."""

from sublet.contracts import features, scheduler_api
from tests.support.samples import gpu
from tests.support.scheduler import StoringScheduler

WITHOUT = {"features": features.of_node(has_apptainer=False)}


def test_it_waits_for_the_node_that_has_apptainer_and_a_set_up_does_not():
    busy = gpu(0, uuid="other", state="busy", idle_seconds=None, lendable_in_seconds=None)
    scheduler = StoringScheduler(limits={"n1": WITHOUT}, n1=[gpu(0)], n2=[busy])
    job_id = scheduler.submit(image="train.sif")
    verdict = scheduler_api.GpuVerdict("n1", 0, "is on a node that has no Apptainer, which --image needs")
    assert verdict in scheduler.ask().explain(scheduler_api.ExplainJob(job_id)).gpus
    plain = scheduler.submit(setup="make")
    assert scheduler.placed() == [(plain, "GPU-0")]
    scheduler.nodes["n2"] = [gpu(0, uuid="other")]
    scheduler.beat()
    assert scheduler.placed() == [(job_id, "other")]


def test_it_is_refused_with_the_fix_if_no_node_can_run_images():
    for limits, fix in ((WITHOUT, "put apptainer on a node's PATH"), ({"features": ()}, "upgrade the nodes")):
        scheduler = StoringScheduler(limits={"n1": limits})
        job = scheduler.state.jobs[scheduler.submit(image="train.sif")]
        assert (job.state, fix in job.reason) == ("rejected", True), job.reason
