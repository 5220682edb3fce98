"""Opens RATE new connections a second to each URL, and prints one line for each request.

usage: load.py RATE TLS_DIR URL...

It signs in as the scheduler, whom RBAC authorises from an API server's first ready answer. Every
fifth request creates a Lease. It stops when its input ends, and fails after an hour. It never retries.
"""
import concurrent.futures, functools, http.client, json, os, select, ssl, sys, time, urllib.parse

rate, tls, urls = int(sys.argv[1]), sys.argv[2], sys.argv[3:]
run = os.urandom(4).hex()


@functools.lru_cache(1)
def context(_certificate_written):
    made = ssl.create_default_context(cafile=f"{tls}/ca.crt")
    made.load_cert_chain(f"{tls}/scheduler.crt", f"{tls}/scheduler.key")
    return made


def request(url, name):
    began = time.time()
    try:
        signed_in = context(os.stat(f"{tls}/scheduler.crt").st_mtime_ns)
        connection = http.client.HTTPSConnection(urllib.parse.urlsplit(url).netloc, timeout=10, context=signed_in)
        if name:
            lease = json.dumps({"metadata": {"name": name}})
            path = "/apis/coordination.k8s.io/v1/namespaces/default/leases"
            connection.request("POST", path, lease, {"Content-Type": "application/json"})
        else:
            connection.request("GET", "/api/v1/namespaces/default")
        response = connection.getresponse()
        response.read()
        connection.close()
        outcome = "ok" if response.status < 300 else f"status {response.status}"
    except Exception as error:
        outcome = repr(error)
    line = {"began": began, "ended": time.time(), "url": url, "wrote": name, "outcome": outcome}
    os.write(1, (json.dumps(line) + "\n").encode())


with concurrent.futures.ThreadPoolExecutor(120 * len(urls)) as pool:
    start = time.monotonic()
    for tick in range(3600 * rate):
        for number, url in enumerate(urls):
            pool.submit(request, url, f"load-{run}-{number}-{tick}" if tick % 5 == 0 else None)
        if select.select([sys.stdin], [], [], max(0, start + (tick + 1) / rate - time.monotonic()))[0]:
            break
    else:
        sys.exit("the client has stopped before the test did")
