"""The README's chart: the longest wait for an answer in each 2 ms around a reload."""

import math

LEFT, WIDTH, TOP, HEIGHT = 56, 640, 36, 190
COLOURS = ("#1f77b4", "#d95f02")


def draw(series, path):
    points = [point for each in series.values() for point in each]
    first, last = min(at for at, _ in points), max(at for at, _ in points)
    ceiling = math.ceil(max(gap for _, gap in points) * 1000 / 4) * 4

    def x(at):
        return round(LEFT + (at - first) / (last - first) * WIDTH, 1)

    def y(milliseconds):
        return round(TOP + HEIGHT - milliseconds / ceiling * HEIGHT, 1)

    shapes = ['<rect width="720" height="270" fill="white"/>']
    for level in range(0, ceiling + 1, ceiling // 4):
        shapes.append(f'<path d="M{LEFT} {y(level)}h{WIDTH}" stroke="#ddd"/>')
        shapes.append(f'<text x="{LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{level} ms</text>')
    for tenth in range(math.ceil(first * 10), math.floor(last * 10) + 1):
        shapes.append(f'<text x="{x(tenth / 10)}" y="244" text-anchor="middle">{tenth * 100}</text>')
    shapes.append('<text x="376" y="262" text-anchor="middle">ms from the first answer of the new process</text>')
    for index, (title, answers) in enumerate(series.items()):
        worst = {}
        for at, gap in answers:
            worst[round(at * 500)] = max(worst.get(round(at * 500), 0), gap)
        line = " ".join(f"{x(slot / 500)},{y(gap * 1000)}" for slot, gap in worst.items())
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{COLOURS[index]}"/>')
        shapes.append(f'<text x="{LEFT + index * 340}" y="20" fill="{COLOURS[index]}">{title}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 270" font-family="sans-serif" font-size="12">'
    path.write_text("\n".join([head, *shapes, "</svg>\n"]))
