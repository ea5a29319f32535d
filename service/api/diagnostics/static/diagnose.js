// Requests to the routes under /diagnostics.

import { ask } from "../../static/shared/server.js";

export const diagnose = (route, body, signal) => ask(`diagnostics/${route}`, body, signal);
