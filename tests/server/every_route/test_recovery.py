"""A stream on any route outlives its worker."""

from concurrent.futures import ThreadPoolExecutor

from tests.server.every_route.wire import ROUTES, Said, ask
from tests.server.harness import wait_for


def test_a_processor_that_goes_by_the_output_goes_on_from_it_after_a_crash(small, saying):
    text = "0123456789" * 45  # a token each
    script = saying(f"{text}</s>")
    script["extra_args"]["delay_s"] = 0.001

    def have_all_begun():
        listed = small.http.get("/v1/requests").json()["data"]
        return sum(each["completion_tokens"] > 2 for each in listed) == len(ROUTES)

    with ThreadPoolExecutor(len(ROUTES)) as pool:
        answers = pool.map(lambda route: ask(small, route, stream=True, **script), ROUTES)
        wait_for(have_all_begun)
        small.worker.kill()
        assert list(answers) == [Said(text, "stop")] * len(ROUTES)
    assert small.service.fleet.restarts == 1
