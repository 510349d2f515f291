"""The verdicts and figures so far, on the terminal and in a JSON file that is rewritten after each check."""

import json


class Results:
    def __init__(self, path, machine, simulation, checks):
        """`checks` has each part's names. The file's earlier results are kept if they are from such a machine too."""
        self._path, self._checks = path, checks
        self._head = {"simulated": simulation is not None, "note": simulation, "machine": machine}
        self._parts = {}
        if path.exists():
            earlier = json.loads(path.read_text())
            if all(earlier.get(key) == value for key, value in self._head.items()):
                self._parts = earlier["parts"]
        self._write()

    def waiting(self, part):
        return [name for name in self._checks[part] if name not in self._parts.get(part, {})]

    def failures(self, parts):
        results = [result for part in parts for result in self._parts.get(part, {}).values()]
        return sum(result["verdict"] in ("failed", "hung") for result in results)

    def forget(self, parts):
        self._parts = {part: results for part, results in self._parts.items() if part not in parts}
        self._write()

    def add(self, part, name, result):
        self._parts.setdefault(part, {})[name] = result
        self._write()
        verdict = result["verdict"].upper() if result["verdict"] in ("failed", "hung") else result["verdict"]
        details = [f"{key} {_short(value)}" for key, value in result.get("figures", {}).items()]
        text = result.get("reason") or ", ".join(details)
        simulated = ", simulated" if self._head["simulated"] else ""
        print(f"{verdict} {part}, {name} ({result['seconds']:.0f} s{simulated}): {text}", flush=True)

    def _write(self):
        waiting = {part: self.waiting(part) for part in self._checks if self.waiting(part)}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self._head | {"parts": self._parts, "not run": waiting}, indent=1) + "\n")
        partial.replace(self._path)


def _short(value):
    return f"{value:.3g}" if isinstance(value, float) else value
