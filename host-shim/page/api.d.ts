// What the page reads of the admin address's JSON.

export interface State {
  ready: boolean;
  problems?: Record<string, string>;
  pools: Pool[];
  aliases?: Alias[];
}

export interface Alias {
  name: string;
  targets: AliasTarget[];
}

export interface AliasTarget {
  target: string;
  weight: number | null;
  requests: { answered: number; failed: number; declined: number; refused: number; cancelled: number };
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
  peers?: { count: number; problem: string | null };
  problems: string[];
  replicas: Replica[];
  classes: PolicyClass[];
  gates: Gate[];
}

export interface Replica {
  id: string;
  rank?: number;
  state: string;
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
  budget: number;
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
