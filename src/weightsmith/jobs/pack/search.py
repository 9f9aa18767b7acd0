"""Finding where a falling, roughly straight function meets a target, in as few evaluations as possible."""

from dataclasses import dataclass, field


@dataclass
class Search:
    """Secant steps from the points seen so far, kept between the nearest on each side of the target."""

    target: float
    slope: float  # a first guess, negative
    least: float
    most: float
    points: dict[float, float] = field(default_factory=dict)

    def next_after(self, x: float, y: float) -> float:
        """Record that the function is `y` at `x`, and return the place to try next."""
        if self.points:
            last_x, last_y = next(reversed(self.points.items()))
            if last_x != x:
                # Where the function is flat, such as when every value rounds to zero, the stride grows.
                self.slope = min((y - last_y) / (x - last_x), self.slope / 4)
        self.points[x] = y
        guess = x + (self.target - y) / self.slope
        above = max((place for place, value in self.points.items() if value > self.target), default=None)
        below = min((place for place, value in self.points.items() if value <= self.target), default=None)
        if above is not None and below is not None and not above < guess < below:
            return (above + below) / 2
        return min(max(guess, self.least), self.most)
