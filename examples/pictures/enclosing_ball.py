"""Plot the minimum enclosing ball, and highlight the support balls, which touch its boundary."""

import numpy as np
from figure_setup import create_figure
from matplotlib.patches import Circle

from cvxcases import enclosing_ball

rng = np.random.default_rng(1)
centers, radii = rng.standard_normal((30, 2)), rng.uniform(0.1, 0.6, 30)
problem = enclosing_ball(centers, radii)
problem.solve()
ball = problem.result

with create_figure(size=(5, 5)) as ax:
    for index, (center, radius) in enumerate(zip(centers, radii, strict=True)):
        color = "tab:orange" if index in ball.support else "tab:blue"
        ax.add_patch(Circle(center, radius, color=color, alpha=0.45))
    ax.add_patch(Circle(ball.center, ball.radius, fill=False))
    ax.plot(*ball.center, "k+")
    ax.set(aspect="equal", title=f"The enclosing ball and its {len(ball.support)} support balls (orange)")
    ax.set_axis_off()
