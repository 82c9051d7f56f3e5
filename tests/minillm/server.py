"""A stand-in for `vllm serve` on this machine's loopback. It can be made slow, wrong and absent."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from jinja2 import TemplateError


class Server(ThreadingHTTPServer):
    """Set `fault` to a function of the path and the answer that returns a status and another answer."""

    daemon_threads = True

    def __init__(self, model, tokenizer, room=64, max_logprobs=20, key=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.model, self.tokenizer, self.room, self.max_logprobs, self.key = model, tokenizer, room, max_logprobs, key
        self.cards, self.shift = [{"id": "teacher"}], 0.0  # a shift makes logits of the log-probabilities
        self.url, self.requests, self.delay = f"http://127.0.0.1:{self.server_port}", [], 0.0
        self.fault, self.lock = lambda path, answer: (200, answer), threading.Lock()
        self.under_way = self.most_under_way = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, *args):
        """A client that timed out has gone."""

    def answer(self, path, request):
        if path == "/v1/models":
            return {"data": [{"max_model_len": None if "parent" in card else self.room} | card for card in self.cards]}
        if path == "/tokenize" and "messages" in request:
            return {"tokens": self.render(request)}
        if path == "/tokenize":
            special = request.get("add_special_tokens", True)
            return {"tokens": self.tokenizer.encode(request["prompt"], add_special_tokens=special)}
        if (k := request["prompt_logprobs"]) > self.max_logprobs:
            raise ValueError(f"Requested prompt logprobs of {k}, which is greater than max allowed")
        if max(map(len, request["prompt"])) >= self.room:
            raise ValueError("max_tokens must be at least 1")
        choices = [{"index": i, "prompt_logprobs": self.score(ids, k)} for i, ids in enumerate(request["prompt"])]
        return {"choices": choices[::-1]}

    def render(self, request):
        for call in (call for message in request["messages"] for call in message.get("tool_calls", ())):
            if "id" not in call or not isinstance(call["function"]["arguments"], str):
                raise ValueError("a tool call is not as OpenAI writes it")
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        options = {name: request.get(name) for name in ("add_generation_prompt", "continue_final_message", "tools")}
        options |= request.get("chat_template_kwargs") or {}
        try:
            return self.tokenizer.apply_chat_template(request["messages"], return_dict=False, **options)
        except TemplateError as error:
            raise ValueError(error) from error

    @torch.no_grad()
    def score(self, ids, k):
        logps = self.model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(1).clamp(min=-9999) + self.shift
        top, own = logps.topk(min(k, logps.size(1))), logps.gather(1, torch.tensor(ids[1:])[:, None])
        tokens = torch.cat([torch.tensor(ids[1:])[:, None], top.indices], 1).tolist()
        rows = zip(tokens, torch.cat([own, top.values], 1).tolist(), strict=True)
        return [None, *({token: {"logprob": value} for token, value in zip(*row, strict=True)} for row in rows)]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with server.lock:
            server.requests.append((self.path, request))
            server.under_way += 1
            server.most_under_way = max(server.most_under_way, server.under_way)
        time.sleep(server.delay)
        with server.lock:
            server.under_way -= 1
            try:
                status, answer = server.fault(self.path, server.answer(self.path, request))
            except ValueError as error:
                status, answer = 400, {"error": {"message": str(error)}}
        if server.key and self.headers.get("Authorization") != f"Bearer {server.key}":
            status, answer = 401, {"error": f"Unauthorized: {self.headers.get('Authorization')}"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *args):
        pass
