// This service's URL as the browser reaches it. Only the browser knows the prefix that a proxy strips.

export const address = location.origin + location.pathname.replace(/\/[^/]*$/, "");
