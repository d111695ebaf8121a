"""An ordinary language model server. It knows nothing of snapshots."""

import socket

import torch
import uvicorn
from fastapi import FastAPI
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("/model")
model = AutoModelForCausalLM.from_pretrained("/model", dtype=torch.float32).eval()
app = FastAPI()


@app.get("/health")
def health():
    return {"ok": True}


@app.get("/generate")
def generate(prompt: str, tokens: int = 24):
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    with torch.inference_mode():
        output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
    answer = output[0, inputs["input_ids"].shape[1] :]
    return {"pod": socket.gethostname(), "text": tokenizer.decode(answer, skip_special_tokens=True)}


@app.get("/likeliest")
def likeliest(prompt: str):
    with torch.inference_mode():
        logits = model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1]
    logprobs, tokens = logits.log_softmax(0).topk(5)
    return {"pod": socket.gethostname(), "tokens": tokens.tolist(), "logprobs": logprobs.tolist()}


uvicorn.run(app, host="0.0.0.0", port=8000, access_log=False)
