apiVersion: apps/v1
kind: Deployment
metadata:
  name: latentserve
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  minReadySeconds: 35 # until the proxy can have found a new replica through the cluster's DNS cache
  selector:
    matchLabels: { app: latentserve }
  template:
    metadata:
      labels: { app: latentserve }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45 # longer than the shutdown delay and timeout together
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: latentserve
          env:
            - { name: LATENTSERVE_SHUTDOWN_DELAY, value: "5" } # the proxy notices /ready within 3 s
            - { name: LATENTSERVE_FORWARDED_ALLOW_IPS, value: "*" } # the NetworkPolicy below lets only the proxy in
            - name: LATENTSERVE_API_KEYS
              valueFrom:
                secretKeyRef: { name: latentserve, key: api-keys, optional: true }
            - name: LATENTSERVE_API_KEY
              valueFrom:
                secretKeyRef: { name: latentserve, key: api-key, optional: true }
          ports: [{ name: http, containerPort: 8000 }]
          resources:
            requests: { cpu: "2", memory: 4Gi }
            limits: { cpu: "2", memory: 4Gi }
          startupProbe: # /health answers while the model loads, so this waits only for the port
            httpGet: { path: /health, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: latentserve-replicas
spec:
  clusterIP: None # the proxy resolves this name to each replica's own address
  selector: { app: latentserve }
  ports: [{ name: http, port: 8000 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: latentserve
spec:
  podSelector:
    matchLabels: { app: latentserve }
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: latentserve-proxy }
        - namespaceSelector: {}
          podSelector:
            matchLabels: { app.kubernetes.io/name: prometheus }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: latentserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: latentserve }
