{{- $groups := ternary (pick .Values "paired") (pick .Values.separate "prefill" "decode") (eq .Values.layout "paired") }}
{{- range $component, $values := $groups }}
{{- $these := dict "root" $ "component" $component }}
{{- $name := printf "%s-%s" (include "baton.name" $) $component }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $these | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # a pod that cannot start must not hold up its node's drain
  selector:
    matchLabels: {{- include "baton.selector" $these | nindent 6 }}
{{- if $.Values.autoscaling.enabled }}
{{- $scaling := $values.autoscaling }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail (printf "%s.autoscaling.minReplicas is %v, above its maxReplicas of %v" $component $scaling.minReplicas $scaling.maxReplicas) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- include "baton.labels" $these | nindent 4 }}
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: {{ $name }} }
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  # The larger need wins. By the queue alone, a fleet that just keeps up would be cut to its minimum.
  metrics:
    {{- range $state := list "waiting" "running" }}
    - type: Object
      object:
        describedObject: { apiVersion: v1, kind: Service, name: {{ include "baton.name" $ }} }
        metric: { name: baton_requests_{{ $state }} }
        target: { type: AverageValue, averageValue: {{ get $scaling (printf "%sPerReplica" $state) | int | quote }} }
    {{- end }}
  behavior:
    # A pod takes minutes to load, and the queue stays long meanwhile.
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{ type: Percent, value: 100, periodSeconds: 180 }]
    scaleDown:
      stabilizationWindowSeconds: {{ int $.Values.autoscaling.scaleDownAfterSeconds }}
      policies: [{ type: Pods, value: 1, periodSeconds: 120 }]
{{- end }}
{{- end }}
