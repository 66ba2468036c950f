// What the page reads of the admin address's JSON.

export interface State {
  ready: boolean;
  health: string;
  alarms: { severity: string; pool: string | null; message: string }[];
  pools: Pool[];
  aliases?: Alias[];
  tenants?: Tenant[];
  batch_jobs?: Record<string, { model: string | null; total: number; completed: number; failed: number; expires_at: number }>;
}

export interface Glossary {
  words: Record<string, string>;
  refusals: Record<string, string>;
}

export interface Outcomes {
  answered: number;
  failed: number;
  declined: number;
  refused: number;
  cancelled: number;
}

export interface Tenant {
  name: string;
  running: number;
  waiting: number;
  requests: Outcomes;
  prompt_tokens: number;
  cached_tokens: number;
  output_tokens: number;
  wait_seconds: number | null;
  first_token_seconds: number | null;
  quotas: { name: string; limit: number; remaining: number; is_spent: boolean }[];
}

export interface Alias {
  name: string;
  targets: AliasTarget[];
}

export interface AliasTarget {
  target: string;
  weight: number | null;
  requests: Outcomes;
  fallbacks: Record<string, number>;
  first_token_seconds: number | null;
  request_seconds: number | null;
  prompt_tokens: number;
  predicted_cached_tokens: number;
  output_tokens: number;
}

export interface Pool {
  name: string;
  policy: string;
  observe_only: boolean;
  trial?: { requests: number; agreements: number; forgone_cached_tokens: number };
  peers?: { count: number };
  serving: number;
  conversations: { parked: number; ttl_seconds: number | null; working_set_replicas: number };
  batch_work?: { running: number; dedicated_replicas: number; evictions: number };
  replicas: Replica[];
  classes: PolicyClass[];
  gates: Gate[];
}

export interface Replica {
  id: string;
  url: string;
  rank?: number;
  state: string;
  stage: string | null;
  reachable: boolean;
  is_removed?: boolean;
  guesses: string[];
  conversations?: { count: number };
  problem?: string;
  models: string[] | null;
  cache_tokens: number;
  host_cache_tokens?: number;
  indexed_tokens: number;
  prefill_tokens_per_second: number;
  load: { requests: number; foreign_requests: number; active_prefill_tokens: number; pinned_tokens: number };
}

export interface PolicyClass {
  name: string;
  profile: string | null;
  requests: number;
  cached_tokens: number;
  uncached_tokens: number;
}

export interface Gate {
  name: string;
  policy_class: string | null;
  profile: string | null;
  budget: number;
  spent_by: number | null;
  room: number | null;
  problem: string | null;
  decisions: Record<string, number>;
}

export interface Step {
  at: number;
  seconds: number;
  requests: number;
  queued: number;
  running: number;
  predicted_cache: { queried_tokens: number; cached_tokens: number };
  observed_cache: { queried_tokens: number; cached_tokens: number };
  predicted_first_token: { count: number; seconds: number };
  observed_first_token: { count: number; seconds: number };
  whole_reply: { count: number; seconds: number };
  splits: number;
}

export interface OutcomeStep {
  at: number;
  seconds: number;
  counts: { outcome: string; reason: string | null; count: number }[];
}

export interface Story {
  id: string;
  at: number;
  path: string;
  model: string | null;
  tenant: string | null;
  pool: string | null;
  policy_class: string | null;
  outcome: string;
  status: number | null;
  reason: string | null;
  prompt_tokens: number;
  waited_seconds: number;
  wait_cause: string | null;
  gate: string | null;
  first_token_seconds: number | null;
  seconds: number;
  summary: string;
  events: { seconds: number; text: string }[];
}

export interface Decision {
  at: number;
  course: string;
  reason: string;
  replica: string | null;
  model: string | null;
  prompt_tokens: number;
  waited_seconds: number;
  rounds: { bucket: string | null; stage: string; policy: string; candidates: Candidate[] }[];
}

export interface Candidate {
  replica: string;
  is_chosen: boolean;
  cached_tokens: number;
  requests: number;
  backlog_tokens: number;
  first_token_seconds: number;
  score: number | null;
  obstacle: string | null;
}
