// The browser's half of live.py.
window.longspan = (() => {
    const KEY = "longspanFields", SKIP = {__type__: "update"};
    const saved = JSON.parse(sessionStorage[KEY] ?? "{}"), views = {}, broken = new Set();
    let isRestored = false, actions = 0;

    // Set or clear a class on the body, such as "offline". style.css shows a banner for each class.
    const mark = (name, isOn) => document.body.classList.toggle(name, isOn);
    const refresh = () => dispatchEvent(new Event("longspan"));

    // Call the server directly. After a failed request, Gradio's client would ignore typing and then reload the page.
    async function call(name, data, signal) {
        try {
            const request = {method: "POST", headers: {"Content-Type": "application/json"}, signal};
            const url = new URL(`gradio_api/run/${name}`, location.origin + location.pathname);
            // Share one unused session. With no session, Gradio copies the whole page for each request.
            const response = await fetch(url, {...request, body: JSON.stringify({data, session_hash: "shared"})});
            const answer = await response.json();
            mark("offline", false);
            return answer.data;
        } catch {
            mark("offline", true);
        }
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
        updates || document.body.classList.contains("offline") ? broken.delete(name) : broken.add(name);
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

    // Gradio has no event for the start of an upload, nor for one that fails.
    addEventListener("change", event => event.target.files?.length && mark("uploading", true), true);
    new PerformanceObserver(list => {
        if (list.getEntries().some(entry => entry.name.includes("/gradio_api/upload"))) mark("uploading", false);
    }).observe({type: "resource"});

    return {act, show, poll, save, restore, refresh};
})();
