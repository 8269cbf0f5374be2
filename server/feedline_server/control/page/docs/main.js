// Shows the OpenAPI spec in Swagger UI.

import { address } from "../address.js";

/** The spec names no server, so "Try it out" would call the root of this host and miss a proxy's prefix. */
const atThisAddress = () => ({
  statePlugins: {
    spec: { wrapActions: { updateJsonSpec: (update) => (spec) => update({ ...spec, servers: [{ url: address }] }) } },
  },
});

SwaggerUIBundle({ url: `${address}/openapi.json`, dom_id: "#docs", deepLinking: true, plugins: [atThisAddress] });
