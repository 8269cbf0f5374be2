// Commands and programs to copy. Each names this service as the browser reaches it.

import { address } from "./address.js";
import { token } from "./token.js";
import { code } from "./widgets.js";

export const EXAMPLE = "example";

/** As one word of a POSIX shell. */
export const quoted = (word) => (/^[\w.:/-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);

export const command = (words) => `feedline ${words} --control ${quoted(address)}`;

/** The token itself is never written into the page. */
export const tokenAdvice = () => token && [" It needs the token in ", code("FEEDLINE_TOKEN"), "."];

// The page cannot know what the workers' data roots hold, so this reads nothing.
export const registerExample = () => `cat > feedline_example.py <<'EOF'
from feedline import fn, pipeline_def, types

@pipeline_def(batch_size=16)
def example():
    images = fn.random.uniform(range=[0, 255], shape=[4, 4, 3], dtype=types.UINT8)
    # Or your own, from class folders under a worker's --data-root:
    # jpegs, labels = fn.readers.file(file_root="train", random_shuffle=True)
    # images = fn.decoders.image(jpegs)
    return fn.resize(images, size=[224, 224])
EOF
${command(`register ${EXAMPLE} feedline_example.py:example`)}`;

// A JSON string is one in Python too.
const literal = JSON.stringify;

/** `pinned` is a version, or empty for the newest. */
export const callExample = ({ name, inputs }, pinned) => `import feedline

client = feedline.connect(${literal(address)})
with client.runner(${literal(name)}${pinned && `, version=${literal(pinned)}`}) as run:
    outputs = run({${inputs.map((input) => `${literal(input.name)}: [...]`).join(", ")}})`;
