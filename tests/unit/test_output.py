import asyncio
import os

from sublet_executor.guests.output import Output


def collect(output):
    chunks = []
    while chunk := output.next_chunk():
        assert output.next_chunk() is chunk
        chunks.append(chunk)
        output.stored()
    return chunks


async def write(output, **streams):
    pipes = {stream: output.open_pipe(stream) for stream in streams}
    for stream, data in streams.items():
        with open(pipes[stream], "wb") as pipe:
            await asyncio.to_thread(lambda pipe=pipe, data=data: (pipe.write(data), pipe.flush()))


async def test_output_under_the_cap_is_kept_byte_for_byte():
    output, data = Output(1, 2**20, lambda: None), os.urandom(300_000)
    await write(output, stdout=data)
    stored = asyncio.Event()
    output.finish(stored.set)
    count = output.chunk_count
    assert not stored.is_set()
    chunks = collect(output)
    assert stored.is_set()
    assert b"".join(chunk.data for chunk in chunks) == data
    assert [chunk.index for chunk in chunks] == list(range(count))


async def test_past_the_cap_the_start_and_each_streams_end_are_kept():
    output = Output(1, 10_000, lambda: None)
    await write(output, stdout=b"start" + b"x" * 500_000 + b"end", stderr=b"Traceback")
    output.finish(lambda: None)
    chunks = collect(output)
    text = {
        kind: b"".join(it.data for it in chunks if it.stream == kind)
        for kind in ("stdout", "stderr", "sublet")
    }
    assert (text["stdout"][:5], text["stdout"][-3:], text["stderr"]) == (b"start", b"end", b"Traceback")
    assert len(text["stdout"]) <= 10_000
    assert b"KiB of output was dropped here" in text["sublet"]


async def test_a_trickle_counts_against_the_cap_by_its_bytes_alone():
    output, chunks = Output(1, 4000, lambda: None), []
    pipe = output.open_pipe("stdout")
    for _ in range(100):
        os.write(pipe, b"a line\n")
        await asyncio.sleep(0.006)
        chunks += collect(output)
    os.close(pipe)
    output.finish(lambda: None)
    assert b"".join(chunk.data for chunk in chunks + collect(output)) == b"a line\n" * 100
