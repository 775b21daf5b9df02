import pytest
from hypothesis import given
from hypothesis import strategies as st

from sublet.errors import SubletError
from sublet.jobspec import job_file, job_options, layout
from sublet_cli.commands.job_flags import JobFlags


def plan(description, cores=24, gpus=8):
    return layout.plan(layout.parse(description), cores, gpus)


@pytest.mark.parametrize(
    "description",
    [
        {
            "cpu_processes": 6,
            "cpu_threads": 3,
            "cpu_process_type": "MPI",
            "cpu_thread_type": "OpenMP",
            "gpu_processes": 2,
            "gpu_threads": 128,
            "gpu_process_type": "OS",
            "gpu_thread_type": "CUDA",
        },
        {
            "cpu_processes": "6",
            "threads_pre_cpu_process": "3",
            "mpi": True,
            "open_mp": True,
            "gpu_processes": "2",
            "threads_pre_gpu_process": "128",
        },
        {"cpu_processes": "6:3", "gpu_processes": "2:128", "mpi": True, "open_mp": True},
        {
            "cores": 6,
            "threads_per_process": 3,
            "gpu_processes": 2,
            "threads_per_gpu_process": 9,
            "mpi": "true",
        },
        {"ranks": 6, "cores_per_rank": 3, "gpus": 2, "use_mpi": True, "threading_type": "OpenMP"},
    ],
)
def test_six_processes_of_three_threads_with_two_gpus_in_every_spelling(description):
    found = plan(description)
    assert (found.cores, found.gpus, found.threads_per_process, found.mpi) == (18, 2, 3, True)


@pytest.mark.parametrize(
    ("cores", "nodes", "threads", "unused"), [(12, 4, 4, 0), (24, 4, 8, 0), (32, 4, 10, 2), (8, 3, 2, 0)]
)
def test_twelve_processes_of_a_third_of_a_node(cores, nodes, threads, unused):
    found = plan({"processes": 12, "threads_per_process": "$CPN / 3"}, cores)
    assert (found.nodes, found.threads_per_process) == (nodes, threads)
    assert {cores - it.cores for it in found.per_node} == {unused}


def test_there_are_as_many_ranks_as_the_larger_count_and_the_first_have_the_gpus():
    found = plan({"cpu_processes": 2, "gpu_processes": "2 * $GPN"}, gpus=2)
    assert [(it.ranks, it.gpus) for it in found.per_node] == [((0, 1), 2), ((2, 3), 2)]
    found = plan({"cpu_processes": 8, "gpu_processes": 2}, cores=4, gpus=1)
    assert [(it.ranks, it.gpus) for it in found.per_node] == [((0, 2, 3, 4), 1), ((1, 5, 6, 7), 1)]


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"processes": 12, "threads_per_process": "$CPN / 3"}, "cpu_threads comes to 0"),
        ({"cpu_threads": 3}, "each rank needs 3 cores, and a node lends 2"),
        ({"gpus_per_rank": 9}, "a rank needs 9 GPUs"),
        ({"gpus_per_rank": 0.5}, "nothing is shared"),
        ({"ranks": 2, "processes": 3}, "ranks and processes disagree"),
        ({"ranks": 2, "gpus_per_rank": 2, "gpus": 4}, "both say how many GPUs"),
        ({"ranks": 0, "gpu_processes": 0}, "1 to 4096 ranks"),
        ({"ranks": "$CPN / ($GPN - 8)"}, "divides by zero"),
        ({"gpu_processes": 0, "gpus_per_rank": "$GPN" + "*1e308" * 15}, "out of range"),
        ({"rank": 2}, "did you mean ranks"),
        ({"mpi": "maybe"}, "use one of: true, false"),
        *(
            ({"ranks": text}, "give a number")
            for text in ("9**9**9", "__import__('os')", "CPN", "$X", "1e999", True, "")
        ),
    ],
)
def test_what_no_node_could_hold_is_an_error_that_says_why(description, message):
    with pytest.raises(ValueError, match=message):
        plan(description, cores=2)


@given(*[st.integers(1, 12)] * 3, st.lists(st.tuples(st.integers(0, 16), st.integers(1, 4)), max_size=12))
def test_every_rank_has_one_place_and_no_node_is_overfilled(ranks, threads, most, room):
    counts = layout.Counts(ranks, threads % 4 + 1, ranks // 2, 1, most)
    if shares := layout.pack(counts, room):
        assert sorted(rank for it in shares.values() for rank in it.ranks) == [*range(ranks)]
        assert next(iter(shares.values())).ranks[0] == 0
        assert all(
            it.cores <= room[at][0] and it.gpus <= room[at][1] and len(it.ranks) <= most
            for at, it in shares.items()
        )


def test_a_job_file_has_flags_and_a_layout_and_its_paths_are_its_own(tmp_path):
    (tmp_path / "rates.txt").write_bytes(b"\xef\xbb\xbf0.1 \r\n\r\n a b\r\n")
    file = tmp_path / "job.toml"
    file.write_text(
        'command = ["train", 3]\neach-line = "rates.txt"\ncwd = "run"\nranks = 2\ngpus = 2\n[env]\nLR = 0.1'
    )
    assert job_file.read(file) == (
        ["train", "3"],
        {
            "each_line": ["0.1", " a b"],
            "cwd": tmp_path / "run",
            "env": {"LR": "0.1"},
            "layout": {"ranks": 2, "gpus": 2},
        },
    )
    for text, message in (
        ('command = "a b"', "list of words"),
        ("each_line = []", "each_line is empty"),
        ("each_line = [[1, 2]]", "quotes"),
        ("tyme = 1", "did you mean time"),
        ("env = {A = [1]}", "quotes"),
    ):
        file.write_text(text)
        with pytest.raises(SubletError, match=message):
            job_file.read(file)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ('processes = "6:3"\ncpu_process_type = "OS"', {"ranks": "2", "mpi": True}, (2, 3, 1, True)),
        ('processes = "6:3"\ngpu_processes = 2', {"cores_per_rank": "1", "gpus": 1}, (6, 1, 1, False)),
        ('gpus = "$GPN / 2"', {}, (4, 1, 4, False)),
        ("gpus = 2", {"ranks": "3"}, (3, 1, 2, False)),
        ("gpus = 2", {"ranks": "3", "gpus_per_rank": "2"}, (3, 1, 6, False)),
        ("ranks = 3\ngpu_processes = 2", {"gpus_per_rank": "2"}, (3, 1, 4, False)),
        ("ranks = 3\ngpus_per_rank = 2", {"gpus": 2}, (3, 1, 2, False)),
    ],
)
def test_a_flag_overrides_the_file_in_any_spelling(tmp_path, text, flags, expected):
    (file := tmp_path / "job.toml").write_text(text)
    found = plan(JobFlags(file=file, **flags).job(("true",))[1]["layout"])
    assert (found.ranks, found.threads_per_process, found.gpus, found.mpi) == expected


def test_an_empty_flag_or_a_layout_that_is_no_dict_is_refused():
    with pytest.raises(SubletError, match="ranks is ''"):
        job_options.build(*JobFlags(ranks="").job(("true",)))
    with pytest.raises(SubletError, match="give layout as a dict"):
        job_options.build(["true"], {"layout": "job.toml"})


@pytest.mark.parametrize(
    ("array", "word", "told"), [("1-3", "--seed={}", True), ("1-3", "{}", False), (None, "d={}", False)]
)
def test_a_placeholder_that_no_task_would_fill_is_pointed_out(capsys, array, word, told):
    assert JobFlags(array=array).job(("train", word))[0] == ["train", word]
    assert ("only where it is a whole argument" in capsys.readouterr().err) == told
