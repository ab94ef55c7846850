// A chat's answer, as its chunks arrive: thinking, text, images and sound.

import { announce, button, copyButton, count, element, relabel } from "./dom.js";
import { Markdown } from "./markdown.js";
import { explainMissing, models } from "./models.js";
import { showError } from "./notice.js";
import { Speech } from "./speech.js";

const REDRAW_MS = 50; // not every frame, since the browser may share its cores with the model
const ENDINGS = { length: "reached the token limit", abort: "stopped" };

export class Answer {
  text = "";
  reasoning = "";
  finishReason = null;
  #usage = null;
  #firstMs = null;
  #lastMs = null;
  #turn;
  #job;
  #redraw = null;
  #markdown = new Markdown();
  #thought = new Markdown();
  #summary = element("summary");
  #thinking = element("details", { hidden: true }, this.#summary, this.#thought.node);
  #speech = null;
  #listen = button("sound", "Listen", () =>
    this.#speech ? this.#speech.stop() : this.readAloud(),
  );

  /** With `isSpoken`, its chunks bring their own sound. */
  constructor(turn, job, isSpoken) {
    [this.#turn, this.#job] = [turn, job];
    turn.body.append(this.#thinking, this.#markdown.node);
    if (!isSpoken) return;
    const speech = this.#startSpeech();
    job.addEventListener("change", () =>
      job.isStopped ? speech.stop() : speech.hold(job.isPaused),
    );
  }

  add({ choices: [choice], usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choice) return;
    const isCancelled = choice.finish_reason === "length" && choice.stop_reason === "abort";
    this.finishReason = isCancelled ? "abort" : (choice.finish_reason ?? this.finishReason);
    const { content, reasoning = "", audio, images = [] } = choice.delta;
    const text = content ?? audio?.transcript ?? "";
    if (audio?.data) this.#speech?.add(Uint8Array.from(atob(audio.data), (c) => c.charCodeAt(0)));
    for (const image of images) {
      const src = image.image_url.url;
      this.#turn.body.append(element("img", { src, alt: "A generated image", className: "made" }));
    }
    if (text || reasoning || images.length) this.#turn.noteOutput();
    if (!(text || reasoning)) return;
    this.text += text;
    this.reasoning += reasoning;
    this.#lastMs = this.#job.now();
    this.#firstMs ??= this.#lastMs;
    this.#redraw ??= setTimeout(() => this.#show(false), REDRAW_MS);
  }

  /** Call it however the stream has ended. */
  end() {
    clearTimeout(this.#redraw);
    this.#show(true);
    this.#speech?.hold(false);
    this.#speech?.finish();
  }

  #show(isWhole) {
    this.#redraw = null;
    this.#thinking.hidden = !this.reasoning.trim();
    this.#summary.textContent = isWhole || this.text ? "Thoughts" : "Thinking…";
    this.#thought.show(this.reasoning);
    this.#markdown.show(this.text);
  }

  addFooter(again) {
    const ending = ENDINGS[this.#job.isStopped ? "abort" : this.finishReason];
    const buttons = this.text ? [copyButton(this.text), this.#listen, again] : [again];
    this.#listen.classList.toggle("lacking", !models.chosen("voice"));
    this.#turn.addFooter(buttons, [...this.#figures(), ending]);
    announce(this.#markdown.prose || "The answer has ended.");
  }

  #figures() {
    if (!this.#usage) return [];
    const { completion_tokens: made, prompt_tokens: read } = this.#usage;
    const cached = this.#usage.prompt_tokens_details.cached_tokens.toLocaleString("en");
    if (!read) return []; // a pipeline in which no model writes
    const seconds = (this.#lastMs - this.#firstMs) / 1000;
    const speed = made > 1 && seconds > 0.05 && ((made - 1) / seconds).toFixed(1);
    return [
      count(made, "token"),
      speed && `${speed} tokens/s`,
      `${cached} of ${count(read, "prompt token")} cached`,
    ];
  }

  readAloud() {
    const voice = models.chosen("voice");
    if (!voice) return explainMissing("voice");
    const text = this.#markdown.prose.trim() || this.text;
    if (text.trim()) this.#startSpeech().read(voice, text).catch(showError);
  }

  #startSpeech() {
    this.#speech = new Speech(() => {
      this.#speech = null;
      relabel(this.#listen, "sound", "Listen");
    });
    relabel(this.#listen, "stop", "Silence");
    return this.#speech;
  }
}
