"""Our own SDK, beside a scene's policy and record."""

import asyncio
import os
from unittest import TestCase

import cloister

raises = TestCase().assertRaises
SEND = """
import os, urllib.request as web
key = {{"Authorization": os.environ["KEY"]}}
web.urlopen(web.Request(os.environ[{!r}], open("record", "rb").read(), key)).status"""
urls = {name: os.environ[name] for name in ("INSURER", "ANALYTICS")}

with cloister.Client("policy.toml", secrets=["KEY"], simulate=True) as client:
    sandbox = client.create(env=urls, volumes=["notes"])
    assert sandbox.about().assurance == "simulated"
    sandbox.write("record", open("record").read(), tag="customer.record")
    assert sandbox.run_code(SEND.format("INSURER")).text == "200"
    assert "403" in sandbox.run_code(SEND.format("ANALYTICS")).error.value
    done = sandbox.run("wc -c; echo oh >&2; exit 3", input=bytes(500_000), tag="customer.record")
    assert (done.status, done.text, done.stderr) == (3, "500000\n", b"oh\n"), done
    assert [file.path for file in sandbox.files()] == ["/work/record", "/work/volumes"]
    with raises(cloister.NotFound):
        sandbox.read("absent")
    with raises(TimeoutError):
        sandbox.run(["sleep", "600"], timeout=0.3)
    with raises(TimeoutError):
        sandbox.run_code("while True: pass", timeout=1)
    assert sandbox.run_code("print('on')").stdout == "on\n"
    with raises(TypeError):
        sandbox.run("cat", input="private", tags="customer.record")
    assert sandbox.pause().processes_survive is False and client.volumes() == ["notes"]
    with raises(cloister.Paused):
        sandbox.run("true", timeout=None)
    if (child := os.fork()) == 0:
        with raises(RuntimeError):
            client.sandboxes()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

    # This policy does not give task.input to the caller.
    for send in lambda it: it.write("a", "b", tag=None), lambda it: it.run("cat", input="b", tag=None):
        tagged = client.create()
        with raises(cloister.Withheld):
            send(tagged)
            tagged.files()

    other = client.create()
    other.write("secret", "hidden", tag="customer.secret")
    with raises(cloister.Withheld):
        other.read("secret")
    with TestCase().assertRaisesRegex(cloister.Withheld, "was not run"):
        other.run_code("1")


async def later():
    async with cloister.AsyncClient("policy.toml", secrets=["KEY"], simulate=True) as client:
        assert [about.id for about in await client.sandboxes()] == [sandbox.id]
        resumed = await client.resume(sandbox.id)
        assert await resumed.read("record") == open("record", "rb").read()
        # The first is given up while it runs, and the second while it waits.
        first = asyncio.create_task(resumed.run_code("open('began', 'w')\nwhile True: pass"))
        await resumed.run("until [ -e began ]; do sleep 0.1; done")
        with raises(TimeoutError):
            await resumed.run_code("given_up = True", timeout=1)
        third = asyncio.create_task(resumed.run_code("import time; time.sleep(1); 'given_up' in dir()"))
        await asyncio.sleep(1)
        first.cancel()
        assert (await third).text == "False"
        copies = await (await client.create()).fork(3)
        done = await asyncio.gather(*(copy.run(["echo", copy.id]) for copy in copies))
        assert [it.text.strip() for it in done] == [copy.id for copy in copies]


asyncio.run(later())
print("passed")
