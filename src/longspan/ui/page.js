// The browser's half of live.py.
window.longspan = (() => {
    const KEY = "longspanFields", SKIP = {__type__: "update"}, FILES_AT_ONCE = 200;
    const saved = JSON.parse(sessionStorage[KEY] ?? "{}"), views = {}, broken = new Set();
    let isRestored = false, actions = 0;

    // Set or clear a class on the body, such as "offline". style.css shows a banner for each class.
    const mark = (name, isOn) => document.body.classList.toggle(name, isOn);
    const refresh = () => dispatchEvent(new Event("longspan"));

    // Call the server directly. After a failed request, Gradio's client would ignore typing and then reload the page.
    async function post(route, request) {
        const url = new URL(`gradio_api/${route}`, location.origin + location.pathname);
        const response = await fetch(url, {method: "POST", ...request}).catch(() => null);
        mark("offline", !response || response.status > 500);  // a proxy answers 502 for a server that is down
        mark("denied", [401, 403].includes(response?.status));
        return response?.ok ? response.json().catch(() => null) : null;
    }

    async function call(name, data, signal) {
        // Share one unused session. With no session, Gradio copies the whole page for each request.
        const body = JSON.stringify({data, session_hash: "shared"});
        return (await post(`run/${name}`, {headers: {"Content-Type": "application/json"}, body, signal}))?.data;
    }

    async function act(name, data) {
        mark("waiting", ++actions > 0);
        const updates = await call(name, data);
        mark("waiting", --actions > 0);
        mark("lost", !updates);
        setTimeout(refresh);
        return updates ?? [];
    }

    // Add the ARIA labels that Gradio 6.34 leaves off radio groups and text boxes with a copy button.
    function tieLabels() {
        for (const control of document.querySelectorAll("fieldset, label textarea:disabled"))
            control.ariaLabel = control.closest(".block").querySelector("[data-testid=block-info]")?.textContent;
    }

    async function show(name, data) {
        tieLabels();
        const view = views[name] ??= {asked: 0, shown: 0}, number = ++view.asked;
        const updates = await call(name, data, AbortSignal.timeout(60000));
        if (number < view.shown) return [];  // a later answer has overtaken this one
        view.shown = number;
        updates || document.body.matches(".offline, .denied") ? broken.delete(name) : broken.add(name);
        mark("broken", broken.size > 0);
        return updates ?? [];
    }

    function poll(name, seconds, element, trigger) {
        const tick = () => !document.hidden && element.closest("[role=tabpanel]")?.offsetParent !== null && trigger();
        setInterval(() => views[name]?.asked === views[name]?.shown && tick(), 1000 * seconds);
        addEventListener("longspan", tick);
        setTimeout(tick);
    }

    function save(names, values) {
        if (isRestored) sessionStorage[KEY] = JSON.stringify(Object.fromEntries(names.map((x, at) => [x, values[at]])));
    }

    function restore(names, values) {
        isRestored = true;
        return names.map((name, at) => name in saved && saved[name] !== values[at] ? saved[name] : SKIP);
    }

    // Returns, as JSON, each chosen file's own name and the path of its copy on the server. Returns "" if there is none.
    async function upload(manner) {
        const kind = {type: "file", multiple: manner === "files", webkitdirectory: manner === "folder"};
        const input = Object.assign(document.createElement("input"), kind), sent = [];
        const event = await new Promise(done => Object.assign(input, {onchange: done, oncancel: done}).click());
        if (event.type === "cancel") return "";
        const files = [...input.files].filter(file => !file.webkitRelativePath.includes("/."));  // such as .git
        mark("uploading", true);
        while (files.length) {
            const batch = files.splice(0, FILES_AT_ONCE), body = new FormData();
            for (const file of batch) body.append("files", file, "upload");
            const paths = await post("upload", {body});
            mark("unsent", !paths);
            if (!paths) return mark("uploading", false), "";
            sent.push(...batch.map((file, at) => [file.webkitRelativePath || file.name, paths[at]]));
        }
        mark("uploading", false);
        return JSON.stringify(sent);
    }

    // The browser makes a download from text that it already has, so that the server never has to serve files.
    function download(text, name) {
        Object.assign(document.createElement("a"), {href: URL.createObjectURL(new Blob([text])), download: name}).click();
    }

    const outdated = message =>
        message?.includes('role="alert"') ? message.replace('"notice error"', '"notice error outdated"') : "";

    // On Enter, a list that also takes typed values would replace checkpoint-2 by the first choice that contains it,
    // checkpoint-20. Leaving the field keeps what was typed. A choice that was reached with the arrow keys still counts.
    let typedIn = null;
    addEventListener("input", event => typedIn = event.target.closest(".takes-text") && event.target, true);
    addEventListener("keydown", event => {
        if (event.key.startsWith("Arrow") && !/Left|Right/.test(event.key)) typedIn = null;
        if (event.key !== "Enter" || event.target !== typedIn || event.isComposing) return;
        event.stopPropagation();
        typedIn.blur();
    }, true);

    return {act, show, poll, save, restore, refresh, upload, download, outdated};
})();
