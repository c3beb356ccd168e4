// The browser's side of the page. page.py binds these functions to Gradio events, and state.py defines the state.
window.deixis = {
    // The fields of the state that the user has changed. They are kept here, not read back from the hidden text box,
    // because Gradio can start two events with the same stale input.
    changes: { revision: 0, exemplars: [] },
    downloadRequests: {},

    updateState(stateJson, controls, isSubmit) {
        const changes = this.changes;
        changes.image = controls.image?.path ?? "";
        if (isSubmit) changes.texts = controls.texts ?? "";
        // An empty number box keeps the previous value.
        if (Number.isFinite(controls.threshold)) changes.threshold = Math.min(Math.max(controls.threshold, 0), 1);
        if (Number.isFinite(controls.layer)) changes.layer = Math.round(controls.layer);
        changes.revision += 1;
        this.image = controls.image;
        if (isSubmit) this.scrollToResults();
        return JSON.stringify({ ...JSON.parse(stateJson), ...changes });
    },

    // Gradio reloads the page when it reconnects after a network failure, so the inputs must survive a reload.
    saveInputs() {
        const texts = document.querySelector("#texts textarea")?.value;
        sessionStorage.deixisInputs = JSON.stringify({ changes: this.changes, image: this.image, texts });
    },

    // Returns the saved values of `controls`, in order. Their change events then request the views.
    restoreInputs(controls) {
        const { changes = this.changes, image, texts } = JSON.parse(sessionStorage.deixisInputs ?? "{}");
        this.changes = changes;
        document.body.dataset.exemplars = changes.exemplars.length;
        addEventListener("pagehide", () => this.saveInputs());
        const saved = { ...changes, image, texts };
        return Object.entries(controls).map(([name, value]) => saved[name] ?? value);
    },

    // page.css dims stale views, and hides the views of another image.
    markStaleViews(stateJson, renderedJson) {
        const state = JSON.parse(stateJson), rendered = JSON.parse(renderedJson);
        document.body.dataset.views =
            state.image !== rendered.image ? "other-image" : state.revision !== rendered.revision ? "stale" : "current";
    },

    scrollToResults() {
        const results = document.getElementById("results"), top = results.getBoundingClientRect().top;
        if (top < 0 || top > innerHeight / 2) results.scrollIntoView();
    },

    toggleMarking() {
        const isMarking = document.body.classList.toggle("marking");
        document.getElementById("mark").ariaPressed = isMarking;
        if (isMarking) document.querySelector("#predictions .canvas")?.scrollIntoView({ block: "nearest" });
    },

    setExemplars(exemplars) {
        this.changes.exemplars = exemplars;
        document.body.dataset.exemplars = exemplars.length;
        document.getElementById("exemplars-changed").click();
    },

    // Returns the page state with a new revision, so that every click is a change event.
    requestDownload(buttonId, stateJson) {
        document.getElementById(buttonId).ariaBusy = "true";
        const state = { ...JSON.parse(stateJson), ...this.changes, revision: Date.now() };
        return (this.downloadRequests[buttonId] = JSON.stringify(state));
    },

    // Ignores the response to a request that a later click has superseded. `file` is null after an error.
    finishDownload(buttonId, requestJson, file) {
        if (requestJson !== this.downloadRequests[buttonId]) return;
        delete this.downloadRequests[buttonId];
        document.getElementById(buttonId).ariaBusy = "false";
        if (file) Object.assign(document.createElement("a"), { href: file.url, download: "" }).click();
    },
};

// While marking is on, a drag on the annotated image adds an exemplar box.
addEventListener("pointerdown", start => {
    const canvas = start.target.closest(".marking #predictions .canvas");
    if (!canvas) return;
    start.preventDefault();
    const { left, top, width, height } = canvas.getBoundingClientRect(), drag = new AbortController();
    const outline = canvas.appendChild(Object.assign(document.createElement("div"), { className: "exemplar" }));
    const toRange = (offsets, size) => offsets.map(x => Math.min(Math.max(x / size, 0), 1)).sort((a, b) => a - b);
    const handleDrag = end => {
        const [x1, x2] = toRange([start.clientX - left, end.clientX - left], width);
        const [y1, y2] = toRange([start.clientY - top, end.clientY - top], height);
        outline.style.inset = [y1, 1 - x2, 1 - y2, x1].map(fraction => `${100 * fraction}%`).join(" ");
        if (end.type === "pointermove") return;
        drag.abort();
        // A cancelled drag, or a click that moved less than 5 pixels, marks nothing.
        if (end.type === "pointercancel" || Math.min((x2 - x1) * width, (y2 - y1) * height) < 5) return outline.remove();
        deixis.toggleMarking();
        deixis.setExemplars([...deixis.changes.exemplars, { image: deixis.changes.image, box: [x1, y1, x2, y2] }]);
    };
    for (const type of ["pointermove", "pointerup", "pointercancel"]) addEventListener(type, handleDrag, { signal: drag.signal });
});

// On a phone, the results are below the inputs, so a new error message can be outside the viewport.
new MutationObserver(() => {
    const message = document.querySelector(".error-message");
    if (message?.offsetParent && message.textContent !== deixis.lastError) message.scrollIntoView({ block: "nearest" });
    deixis.lastError = message?.offsetParent ? message.textContent : null;
}).observe(document.documentElement, { childList: true, subtree: true, attributeFilter: ["data-views"] });

// Gradio silently drops a file without an image MIME type, which many browsers do not assign to HEIC.
// Report every file as an image, and let the server's decoder validate it.
Object.defineProperty(File.prototype, "type", {
    get() {
        const type = Reflect.get(Blob.prototype, "type", this);
        return type.startsWith("image/") ? type : "image/unknown";
    },
});
