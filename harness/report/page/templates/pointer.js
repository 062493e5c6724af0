// Shows the values under the pointer, on every line chart.
const reading = Object.assign(document.body.appendChild(document.createElement("div")), { id: "reading", hidden: true });
for (const chart of document.querySelectorAll(".chart[data-readings]")) {
  const lines = JSON.parse(chart.dataset.readings), pointer = chart.querySelector(".pointer");
  chart.addEventListener("pointerleave", () => (reading.hidden = true));
  chart.addEventListener("pointermove", event => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
    const nearest = points => points.reduce((a, b) => (Math.abs(a[0] - x) <= Math.abs(b[0] - x) ? a : b));
    const found = lines.map(([label, points]) => [label, nearest(points)]);
    reading.textContent = found.map(([label, [, at, value]]) => `${label} at ${at}: ${value}`).join("\n");
    reading.hidden = false;
    reading.style.left = `${Math.min(event.clientX + 14, innerWidth - reading.offsetWidth - 20)}px`;
    reading.style.top = `${event.clientY + 14}px`;
    pointer.setAttribute("transform", `translate(${nearest(found.map(([, point]) => point))[0]})`);
  });
}
