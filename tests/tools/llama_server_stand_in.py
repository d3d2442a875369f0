"""A program that answers as llama-server does, with "Hi" and the asked number of tokens. It logs each request."""

import json
from argparse import ArgumentParser
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with Path(__file__).with_name("requests.jsonl").open("a") as log:
            print(json.dumps(request), file=log)
        self.do_GET()
        for chunk in ({"choices": [{"text": "Hi"}]}, {"usage": {"completion_tokens": request["max_tokens"]}}):
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


if __name__ == "__main__":
    parser = ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    address, _ = parser.parse_known_args()
    HTTPServer((address.host, address.port), Handler).serve_forever()
